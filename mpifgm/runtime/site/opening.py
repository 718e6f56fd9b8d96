"""A site's start-up, once it has a model: agree with rank 0, resume, and get the shared weights."""

from mpifgm.compression.config import Sync
from mpifgm.errors import Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.protocols.base import Setting
from mpifgm.protocols.rounds import RoundSite
from mpifgm.records.claim import is_shared
from mpifgm.records.schema import log_path
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Steps, fingerprint, say
from mpifgm.runtime.site.checkpointing import Checkpointer
from mpifgm.runtime.site.crew.replicas import CrewModel
from mpifgm.runtime.site.crew.speaker import Speaker
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.trainee import Trainee
from mpifgm.runtime.site.turns import Turns


def open_site(node: SiteNode, trainee: Trainee) -> Steps[Turns]:
    config, out, replica = node.config, trainee.out, trainee.replica
    checkpointer = Checkpointer(node, trainee)
    found = checkpointer.intact() if trainee.restoring is m.Restoring.CHECKPOINT else ()
    text, folder = (config.toml(as_given=True), str(out)) if trainee.own_loop and node.rank == 1 else (None, None)
    agreed = tuple(replica.layout), fingerprint(config)
    node.send(COORDINATOR, m.Ready(*agreed, found, text, folder, trainee.restoring, node.ranks, node.number))
    start = yield from node.expect(m.Start)

    node.config = config = config.model_copy(update={"format": start.format})
    shares, sync = config.data.shares(node.sites), Sync(*start.sync)
    replica.configure(sync, node.may_lag, takes_newcomers=issubclass(config.definition.site, RoundSite))
    setting = Setting(shares, config.seed, sync, config.stop.batches, config.model.sums_exactly, trainee.examples)
    machine = config.definition.site(node.rank, config.protocol, setting, replica)
    node.batches, was_done = start.batches, False
    if start.checkpoint is not None and start.checkpoint in found:
        was_done = checkpointer.restore(start.checkpoint, machine if start.whole else None)
        if trainee.own_loop and node.rank == 1:
            say("the checkpoint has replaced the script's weights and optimiser; join(restore=False) keeps them")
    if log_path(out, node.number, start.attempt).exists():
        raise Refusal(f"{out} at site {node.rank} holds another run's log. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    node.open_log(out, start.attempt)
    node.tell_crew("log", start.attempt, node.log and node.log.about, node.seconds)

    shares_folder = is_shared(out, start.attempt, start.token)
    node.send(COORDINATOR, m.Digest(b"" if start.whole else replica.digest(), shares_folder))
    while not isinstance(order := (yield from node.expect(m.Go, m.Donate, m.Weights)), m.Go):
        if isinstance(order, m.Weights):
            replica.adopt(order.state)
        else:
            node.send(COORDINATOR, m.Weights(dict(enumerate(replica.anchor_arrays()))))
    turns = (Speaker if isinstance(replica, CrewModel) else Turns)(node, trainee, machine, checkpointer, shares_folder)
    turns.begin(anew=not start.whole, was_done=was_done)
    return turns
