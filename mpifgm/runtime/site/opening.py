"""A site's start-up, once it has a model: agree with rank 0, resume, and get the shared weights."""

from mpifgm.compression.config import Sync
from mpifgm.errors import Refusal
from mpifgm.messages import COORDINATOR
from mpifgm.protocols.base import Setting, Site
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
    out, replica = trainee.out, trainee.replica
    checkpointer = Checkpointer(node, trainee)
    found = checkpointer.intact() if trainee.restoring is m.Restoring.CHECKPOINT else ()
    supplies = trainee.own_loop and node.rank == 1
    node.introduce(ready(node, trainee, found, *((node.config.toml(as_given=True), str(out)) if supplies else ())))
    start = yield from node.expect(m.Start)

    machine = build_machine(node, trainee, start, Sync(*start.sync))
    node.batches, was_done = start.batches, False
    if start.checkpoint is not None and start.checkpoint in found:
        was_done = checkpointer.restore(start.checkpoint, machine if start.whole else None)["done"] and start.whole
        if supplies:
            say("the checkpoint has replaced the script's weights and optimiser; join(restore=False) keeps them")
    if log_path(out, node.number, start.attempt).exists():
        raise Refusal(f"{out} at site {node.rank} holds another run's log. Choose another --out.")
    open_logs(node, trainee, start.attempt)

    shares_folder = is_shared(out, start.attempt, start.token)
    node.send(COORDINATOR, m.Digest(b"" if start.whole else replica.digest(), shares_folder))
    while not isinstance(order := (yield from node.expect(m.Go, m.Donate, m.Weights)), m.Go):
        if isinstance(order, m.Weights):
            replica.adopt(order.state)
        else:
            node.send(COORDINATOR, m.Weights(dict(enumerate(replica.anchor_arrays()))))
    turns = turns_for(trainee)(node, trainee, machine, checkpointer, shares_folder)
    turns.begin(anew=not start.whole, was_done=was_done)
    return turns


def ready(
    node: SiteNode, trainee: Trainee, found: tuple[int, ...], config: str | None = None, out: str | None = None
) -> m.Ready:
    return m.Ready(
        layout=tuple(trainee.replica.layout),
        fingerprint=fingerprint(node.config),
        checkpoints=found,
        config=config,
        out=out,
        restoring=int(trainee.restoring),
        validates=bool(trainee.validate),
        ranks=node.ranks,
        number=node.number,
        pretrained=trainee.replica.tensors.look_pretrained(),
    )


def build_machine(node: SiteNode, trainee: Trainee, start: m.Start, sync: Sync) -> Site:
    node.config = config = node.config.in_format(start.format)
    trainee.replica.configure(sync, node.may_lag, takes_newcomers=issubclass(config.definition.site, RoundSite))
    shares, sums = config.data.shares(node.sites), config.model.sums_exactly
    setting = Setting(shares, config.seed, sync, config.stop.batches, sums, trainee.examples)
    return config.definition.site(node.rank, config.protocol, setting, trainee.replica)


def open_logs(node: SiteNode, trainee: Trainee, attempt: int) -> None:
    trainee.out.mkdir(parents=True, exist_ok=True)
    node.open_log(trainee.out, attempt)
    node.tell_crew("log", attempt, node.log and node.log.about, node.seconds)


def turns_for(trainee: Trainee) -> type[Turns]:
    return Speaker if isinstance(trainee.replica, CrewModel) else Turns
