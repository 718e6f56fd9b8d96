"""All that a site can tell, by the fields of the messages that tell it.

The gate sends no field that is not listed here, and a dry run prints this same list, so the two cannot differ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Topic(NamedTuple):
    words: str
    fields: str  # Each is written Message.field, and a message with no field by its name alone.
    under_privacy: bool = True  # Otherwise a private site sends the fields empty.
    record: Callable[[Any], Any] | None = None  # It picks from the message what is noted in place of the words.


def _of(message: str, fields: str) -> str:
    return "".join(f" {message}.{field} " for field in fields.split())


BEFORE_TRAINING = {
    "host_name": Topic("This computer's name.", "Arrival.host", record=lambda message: message.host),
    "cores": Topic("Its number of cores.", "Arrival.cores", record=lambda message: len(message.cores)),
    "gpu": Topic("Under mpirun, which GPU it has.", "Ready.gpu"),
    "model_tensors": Topic(
        "The names, shapes and types of the model's tensors.", "Ready.layout", record=lambda ready: len(ready.layout)
    ),
    "settings": Topic(
        "A digest of its config, its number of ranks, and which checkpoints it has. A script tells its whole config.",
        _of("Ready", "fingerprint checkpoints config out restoring validates ranks number total_steps"),
    ),
    "training_examples": Topic(
        "The number of examples that it trains on.", "Ready.examples", False, lambda message: message.examples
    ),
    "data": Topic("This summary of its data:", "Offer.summary", False, lambda message: message.summary),
}
IN_TRAINING = {
    "progress": Topic(
        "The number of batches trained, its time in all, and when it pauses, saves or ends.",
        _of("Progress", "batches round peer_bytes peer_control_bytes")
        + _of("Digest", "keeps_state shares_folder attempt round batches")
        + _of("Heartbeat", "batches pieces")
        + _of("Report", "sent_to trained ready")
        + _of("Resting", "resting done")
        + _of("Request", "reason interrupt")
        + _of("Saved", "number rows")
        + _of("Drift", "round batches")
        + _of("Violation", "round batches")
        + _of("Increment", "round subround")
        + _of("Zeta", "round subround")
        + _of("Push", "version last")
        + _of("Mix", "epoch stage")
        + _of("Assessed", "batches validation")
        + _of("Trouble", "exit_status site_says_why")
        + "Overdue.round Probe.round Wake.epoch Reached.epoch Paused.sent Digests.seconds Leaving.means_to_return "
        + "Given.place Given.passes Agreed Farewell Gone",
    ),
    # A private batch has a secret size, which its time would show.
    "pace": Topic("The time that its latest batches took.", "Progress.batch_seconds Progress.overheads", False),
    "updates": Topic(
        "Updates of the model, and of statistics such as BatchNorm's. Without privacy.epsilon, these may reveal "
        "something of examples.",
        "Drift.update Violation.update Push.update Update.tensors Update.sparse Update.is_loaded Mix.values",
    ),
    "drift": Topic(
        "How far its model has drifted, and in which rough direction, such as the signs of a few hundred values.",
        "Drift.norm2 Violation.norm2 Probe.norm2 Probe.summary Increment.amount Zeta.value Update.gauges",
    ),
    "optimiser_moments": Topic(
        "Summaries of Adam's second moments, or of a like optimiser's: the mean of each row and column of a tensor.",
        "Update.moments",
    ),
    "weights": Topic(
        "Digests of its model's tensors and, when asked, the tensors themselves. Those listed in local stay here.",
        "Digest.marks Digests.digests Adopted.digest Adopted.unregistered Adopted.was_edited Weights.state "
        "Snapshot.state ModelSaved.file Gained.buffers Added.segments Added.values",
    ),
    "growth": Topic("For an ELM that grows, how many inputs and classes it has met.", _of("Wider", "features classes")),
    "training_scores": Topic(
        "The loss and accuracy of its batches, summed between reports.", "Progress.own Progress.shared", False
    ),
    "held_out_scores": Topic(
        "The shared model's loss and accuracy, summed over its validation rows and over its held-out rows.",
        "Assessed.score Adopted.validation Scored.score",
        False,
    ),
    "final_scores": Topic(
        "The final model's scores on the held-out rows, also for each class that it has named. With evaluation.alone, "
        "the same scores for a model that it trains alone, which is not sent.",
        "Scored.results",
        False,
        lambda message: message.results,
    ),
    "score_histograms": Topic("Counts of those held-out rows, by class and by score.", "Scored.tally", False),
    "logged_values": Topic(
        "Whatever a script gives to site.log, and under mpifgm launch its loss.",
        "Progress.metrics",
        False,
        lambda message: sorted(message.metrics),
    ),
    "means": Topic("Whatever a script gives to site.mean.", "Share.values Share.weight", False),
    "collectives": Topic(
        "Under mpifgm launch, whatever the script gives to torch.distributed. It goes on to the other sites.",
        "Given.operation Given.parts",
        False,
    ),
    "first_batch": Topic(
        "Three bytes of a digest of a script's first batch, to notice sites that have the same data.",
        "FirstBatch.digest",
        False,
    ),
    "epsilon": Topic("Its limit for epsilon, if it has one.", "Scored.epsilon", record=lambda message: message.epsilon),
    "last_words": Topic(
        "That it has left or failed. A message that could quote its data stays here.",
        "Trouble.text Leaving.why",
        record=lambda message: getattr(message, "text", None) or message.why,
    ),
}
TOPICS = BEFORE_TRAINING | IN_TRAINING
TOPIC_OF = {field: name for name, topic in TOPICS.items() for field in topic.fields.split()}
