"""The runtime's own messages, in the order that a run uses them."""

from collections.abc import Mapping
from dataclasses import field
from enum import IntEnum
from typing import Annotated, Any

import numpy as np
from pydantic import Strict

from mpifgm.compression.dense import Deflated
from mpifgm.compression.segments import Layout, Segment, State, common_segments
from mpifgm.compression.update import Rate, Update
from mpifgm.learning.score import Score
from mpifgm.messages import Message
from mpifgm.protocols import PROTOCOLS
from mpifgm.sync.config import Sync


class Restoring(IntEnum):
    """Where a site's weights come from, if its folder holds an unfinished run."""

    CHECKPOINT, SCRIPT, AFRESH = range(3)


# Starting.


class Arrival(Message, kind="runtime", code=1):
    host: str
    cores: tuple[int, ...]


class Placement(Message, kind="runtime", code=2):
    local_rank: int
    threads: int
    drift_at: int | None  # Rank 0 may have taken it from the run's folder.
    default_out: str
    sites: int
    served_config: str  # A site that dials in is given the config, or what overrides its script's.


class Offer(Message, kind="runtime", code=3):
    summary: dict[str, Any]


class Agreement(Message, kind="runtime", code=4):
    schema: str


class Ready(Message, kind="runtime", code=5):
    layout: tuple[Segment, ...]
    fingerprint: tuple[bytes, bytes]
    checkpoints: tuple[int, ...]
    config: str | None  # from site 1 of a user's loop, where rank 0 has none of its own
    out: str | None
    restoring: Annotated[Restoring, Strict(False)]
    validates: bool
    ranks: int
    number: int  # of the log of the rank that speaks for the site
    examples: int  # This and the next are 0 if they are not known.
    total_steps: int
    gpu: str = ""  # This is its UUID. A site that dials in does not tell.


class Start(Message, kind="runtime", code=6):
    attempt: int
    token: str
    site_timeout: float
    sync: Sync
    rate: Rate
    share: float  # This is the site's share of all batches.
    checkpoint: int | None
    whole: bool  # Everything is restored from it. Otherwise the round and the drift are not.
    batches: int


class Digest(Message, kind="runtime", code=7):
    """What a site has. One that has trained keeps its own state buffers, such as masks."""

    checksums: tuple[bytes, ...]  # There is one for each tensor that is not local.
    keeps_state: bool
    shares_folder: bool
    attempt: int  # Its anchor is from this start of the coordinator, or from none if that is −1.
    round: int
    batches: int

    def differing(self, checksums: Mapping[int, bytes], layout: Layout) -> list[int]:
        own = dict(zip(common_segments(layout), self.checksums, strict=False))
        compared = (index for index in checksums if layout[index].is_exchanged or not self.keeps_state)
        return [index for index in compared if own.get(index) != checksums[index]]


class SendWeights(Message, kind="runtime", code=8):
    segments: tuple[int, ...]


class Weights(Message, kind="model", code=9):
    state: State


class Missed(Message, kind="model", code=102):
    steps: tuple[Update, ...]


class Quota(Message, kind="control", code=103):
    """Sites have come or gone, so the remaining batches are dealt anew.

    The run had come `progress` of its way when the site had trained `since` batches, which places its schedule.
    """

    batches: int
    since: int = 0
    progress: float = 0.0


class Go(Message, kind="runtime", code=10):
    round: int
    quota: Quota | None


# Training.


class Turn(Message, kind="runtime", code=11):
    """Deterministic timings: take the next message from each of `senders`, or train one batch."""

    senders: tuple[int, ...]
    train: bool


class Report(Message, kind="runtime", code=12):
    sent_to: tuple[int, ...]
    trained: bool
    ready: bool


class Progress(Message, kind="runtime", code=13):
    """The scores and the bytes sent to other sites are those since the last of these."""

    batches: int
    round: int
    own: Score | None
    shared: Score | None
    peer_bytes: int
    peer_control_bytes: int
    metrics: dict[str, float]  # the latest value of each name that was logged meanwhile
    batch_seconds: float | None = None  # Each of those batches took this long, not counting any wait.
    overheads: tuple[float, ...] = ()  # The rounds' work, and the waiting, as shares of the time spent training.


class Heartbeat(Message, kind="runtime", code=14):
    batches: int = 0
    pieces: int = 0  # The sender has had this many parts of frames.


class Fetch(Message, kind="runtime", code=15):
    segments: tuple[int, ...]


class Snapshot(Message, kind="runtime", code=16):
    state: State


class Resting(Message, kind="control", code=17):
    resting: bool
    done: bool


class Stop(Message, kind="control", code=18):
    pass


class Assess(Message, kind="runtime", code=106):
    """It asks for the shared model's score on the site's held-out rows, or on those set aside for validation."""

    batches: int
    validation: bool = False
    best: int = 0  # The best model so far is of this batch.


class Assessed(Message, kind="runtime", code=107):
    batches: int
    score: Score | None
    validation: bool = False


class Limit(Message, kind="control", code=108):
    """The site is ahead of the others, and is to pause once it has trained this many batches. Zero lifts that."""

    batches: int


class Share(Message, kind="control", code=19):
    """A site's part in a mean, for which it waits."""

    values: tuple[float, ...]
    weight: float


class Mean(Message, kind="control", code=20):
    values: tuple[float, ...]


class Given(Message, kind="control", code=114):
    """A site's part in a collective of a launched script: some bytes from each of its ranks. See `job.py`."""

    operation: str
    place: int  # This is twice the batches that it has trained, and one more while it is in the next.
    passes: int  # It has made this many backward passes in which DDP would have averaged the gradients.
    parts: tuple[bytes, ...]


class Gathered(Message, kind="control", code=115):
    """With no parts, the collective has not taken place: the site is behind that batch, or is to go on without it."""

    others: dict[int, tuple[bytes, ...]] | None
    batches: int = 0
    is_background: bool = False


# These are the operations that mean something to rank 0.
START, END, NEW_MODEL, UNEVEN_END = "start", "exit", "a new model", "the end of join()"
COMPARISON = "a comparison of the models"
READ, MEET, PASSED, BACKGROUND = "read", "meet", "passed", "in a thread: "


class Awaited(Message, kind="control", code=117):
    """The site is to say when it comes to this place, and when it goes past it."""

    place: int


class Settling(Message, kind="control", code=116):
    """The site is to take its mail until `Settled` comes."""


class Settled(Message, kind="control", code=118):
    pass


class Signal(Message, kind="runtime", code=123):
    """Every rank's script is to get this signal."""

    name: str


FOR_A_JOB = (Gathered, Awaited, Settling, Signal)


class FirstBatch(Message, kind="runtime", code=119):
    digest: bytes


class Request(Message, kind="runtime", code=21):
    """A site asks for the run to end: for good, or after a checkpoint."""

    reason: str
    interrupt: bool


# Checkpoints.


class Pause(Message, kind="runtime", code=22):
    urgent: bool  # a site that is away answers when it is back, instead of declining


class Paused(Message, kind="runtime", code=23):
    sent: dict[int, int] | None  # None if the site cannot pause now


class Save(Message, kind="runtime", code=25):
    number: int
    expected: int  # messages that were sent to this site, which must all have arrived


class Saved(Message, kind="runtime", code=26):
    number: int
    rows: dict[int, dict[str, int]]  # in each table of each rank's log


class Continue(Message, kind="runtime", code=27):
    pass


class Prune(Message, kind="runtime", code=42):
    keep: tuple[int, ...]


# Ending.


class Compare(Message, kind="runtime", code=28):
    pass


class Digests(Message, kind="runtime", code=29):
    """Digests of the segments that the rounds have not kept equal, and how the site spent its time."""

    digests: dict[int, tuple[bytes, int]]
    seconds: tuple[float, float, float]


class Adopt(Message, kind="runtime", code=40):
    """The shared model becomes the site's own, for good."""


class Adopted(Message, kind="runtime", code=41):
    digest: bytes
    unregistered: dict[str, bytes]  # digests of tensors that the model gained and no optimiser was given
    validation: Score | None
    has_hooks: bool = False  # A framework's last hooks are to run on this model, for which it needs another `Compare`.


class SendGained(Message, kind="runtime", code=121):
    names: tuple[str, ...]


class Gained(Message, kind="model", code=122):
    """These are buffers that the model gained after join, from the site whose values all are to end with."""

    buffers: dict[str, np.ndarray]


class KeepBest(Message, kind="runtime", code=109):
    """The run ends with the model of an earlier batch. `state` is empty for a site that has no use for it."""

    batches: int
    state: State


class ScoreModel(Message, kind="runtime", code=110):
    batches: int


class Scored(Message, kind="runtime", code=111):
    score: Score | None
    tally: tuple[Deflated, ...]
    results: dict[str, float]
    epsilon: float | None


class SaveModel(Message, kind="runtime", code=30):
    pass


class ModelSaved(Message, kind="runtime", code=31):
    file: np.ndarray | None  # unless the site could write it into rank 0's folder


class Finish(Message, kind="runtime", code=32):
    status: str
    reason: str
    # A site that has dialled in is given a part of rank 0's log, for its own folder.
    excerpt: dict[str, bytes] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)


class FinalModel(Message, kind="runtime", code=112):
    """It takes the place of `Start` for a site that comes when the run has finished."""

    file: np.ndarray
    batches: int
    finish: Finish


class Farewell(Message, kind="runtime", code=33):
    pass


class Trouble(Message, kind="runtime", code=34):
    exit_status: int
    text: str
    site_says_why: bool = False  # The cause might quote its data, so the text is only that it has ended.


class Leaving(Message, kind="runtime", code=43):
    """A site cannot go on, though the run might."""

    why: str
    means_to_return: bool = False


class WriteStacks(Message, kind="runtime", code=113):
    why: str


class Halt(Message, kind="runtime", code=35):
    exit_status: int
    text: str


class Gone(Message, kind="runtime", code=36):
    pass


# Growing. Rank 0 draws every new weight once. Messages keep their order, so a site grows before it sees a step of the
# new shape. A drift of an old shape is padded with zeros.


class Wider(Message, kind="control", code=44):
    """A site has met a batch that its model cannot take, and waits."""

    features: int
    classes: int


class Growth(Message, kind="model", code=45):
    classes: int
    rows: np.ndarray  # of A, for new features
    columns: np.ndarray  # of A, for new hidden nodes
    biases: np.ndarray


class Added(Message, kind="model", code=46):
    """Parameters that a site's optimiser has gained, as it asks for them; and as rank 0 then gives them to all."""

    segments: tuple[Segment, ...]
    values: tuple[np.ndarray, ...]


OF_GROWTH = (Wider, Growth, Added)


# Mail is delivered when the timing says so. All other messages are acted on as they arrive.
_OF_PROTOCOLS = [cls for protocol in PROTOCOLS.values() for cls in protocol.messages]
_OF_THE_RUNTIME = [Resting, Stop, Quota, Assess, Assessed, Limit, Share, Mean, Settled]
MAIL = tuple(dict.fromkeys([*_OF_THE_RUNTIME, *OF_GROWTH, *_OF_PROTOCOLS]))
IMMEDIATE = tuple(cls for cls in Message.__subclasses__() if cls.__module__ == __name__ and cls not in MAIL)
ALL = IMMEDIATE + MAIL
