"""A site's side of the handshake, once it has a model. `coordinator/admission.py` shows the messages."""

from pathlib import Path
from typing import NoReturn, cast

from mpifgm.compression.segments import checksum, common_segments, local_segments
from mpifgm.errors import FINISHED, Refusal
from mpifgm.messages import COORDINATOR, Message
from mpifgm.protocols.base import Setting, SiteMachine
from mpifgm.protocols.rounds import Drift
from mpifgm.records.files import log_path
from mpifgm.records.live import is_shared, say
from mpifgm.runtime import messages as m
from mpifgm.runtime.node import Ended, Work, fingerprint
from mpifgm.runtime.site.checkpointing import Checkpointer
from mpifgm.runtime.site.closing import take_the_final_model
from mpifgm.runtime.site.group.meetings import Leader
from mpifgm.runtime.site.group.replicas import GroupModel
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.runner import SiteRunner
from mpifgm.runtime.site.workload import Workload


class RunIsOver(Ended):
    """The site has come to a run that has finished, and has been given its model."""

    def __init__(self, out: Path, final: m.FinalModel) -> None:
        super().__init__(FINISHED, f"the run has finished; its final model is now in {out}")
        self.final = final


class Session:
    """A site's stay in a run. This one lasts as long as the run does, and rank 0 says when to save and restore."""

    def __init__(self, node: SiteNode, workload: Workload) -> None:
        self.node, self.workload, self.checkpointer = node, workload, Checkpointer(node, workload)
        self._found = self.checkpointer.intact() if workload.restoring is m.Restoring.CHECKPOINT else ()
        self._position = -1, 0  # These are the attempt and the round that the anchor is from.
        self._has_restored = self._was_done = False

    @property
    def is_due(self) -> bool:
        return False

    @property
    def is_cut_off(self) -> bool:
        return False

    def before_batch(self) -> None:
        """The loop may have changed the model since the last."""

    def attend(self, runner: SiteRunner) -> Work[None]:
        """Does, between two batches, whatever the site does on its own account."""
        yield from ()

    def before_farewell(self, machine: SiteMachine) -> None:
        """Rank 0 has had the last checkpoint saved already."""

    def open(self) -> Work[SiteRunner]:
        self.node.introduce(self._ready())
        machine, start, go = yield from self._enter()
        kind = Leader if isinstance(self.workload.replica, GroupModel) else SiteRunner
        runner = kind(self, machine, go.quota)
        runner.begin(anew=not start.whole, was_done=self._was_done)
        return runner

    def _ready(self) -> m.Ready:
        node, workload = self.node, self.workload
        config, out = node.config_and_folder(workload.out) if workload.own_loop else (None, None)
        return m.Ready(
            layout=tuple(workload.replica.layout),
            fingerprint=fingerprint(node.config),
            checkpoints=self._found,
            config=config,
            out=out,
            restoring=workload.restoring,
            validates=bool(workload.assessor and workload.assessor.validates),
            ranks=node.ranks,
            number=node.number,
            examples=0 if workload.own_loop or workload.examples == 1 else workload.examples,
            total_steps=workload.total_steps,
            gpu=node.gpu_to_tell(),
        )

    def _enter(self) -> Work[tuple[SiteMachine, m.Start, m.Go]]:
        node, replica = self.node, self.workload.replica
        order: Message = yield from node.expect(m.Start, m.FinalModel)
        if isinstance(order, m.FinalModel):
            self._take_the_final_model(order)
        start = cast(m.Start, order)
        while not isinstance(order, m.Go):
            match order:
                case m.Start():  # It comes again if the coordinator restarts meanwhile.
                    start, machine = order, self._build_machine(order)
                    node.shares_folder = is_shared(self.workload.out, start.attempt, start.token)
                    self._restore(start, machine)
                case m.Weights(state):
                    replica.adopt(state)
                case m.Missed(steps):
                    for step in steps:
                        replica.apply(step)
            if isinstance(order, m.SendWeights):
                node.send(COORDINATOR, m.Weights(self.workload.common(order.segments)))
            else:
                node.send(COORDINATOR, self._digest(start))
            order = yield from node.expect(m.Start, m.Weights, m.Missed, m.SendWeights, m.Go)
        node.attempt = start.attempt
        if not start.whole:
            machine.round = order.round
        return machine, start, order

    def _take_the_final_model(self, final: m.FinalModel) -> NoReturn:
        node, workload = self.node, self.workload
        if self._found and not self._has_restored:
            self.checkpointer.restore(self._found[0], None)
        elif not self._has_restored and local_segments(workload.replica.layout):
            raise Refusal(
                f"The run has finished, and {workload.out} has no checkpoint with this site's local tensors, so "
                "it has no model. Take part in a new run that starts from this one, with model.init."
            )
        take_the_final_model(node, workload, final)
        node.fall_quiet()
        node.send(COORDINATOR, m.Farewell())
        raise RunIsOver(workload.out, final)

    def _restore(self, start: m.Start, machine: SiteMachine) -> None:
        node, workload = self.node, self.workload
        node.batches = start.batches
        if start.checkpoint is not None and start.checkpoint in self._found:
            state = self.checkpointer.restore(start.checkpoint, machine if start.whole else None)
            self._has_restored, self._was_done = True, state["done"] and start.whole
            if workload.own_loop and node.rank == 1:
                say("the checkpoint has replaced the script's weights and optimiser; join(restore=False) keeps them")
        if log_path(workload.out, node.number, start.attempt).exists():
            raise Refusal(f"{workload.out} at site {node.rank} holds another run's log. Choose another --out.")
        self._open_logs(start.attempt)

    def _build_machine(self, start: m.Start) -> SiteMachine:
        node, workload = self.node, self.workload
        node.config = config = node.config.with_keys({"site_timeout": start.site_timeout})
        takes_newcomers = config.definition.has_rounds
        workload.replica.configure(start.sync, node.may_lag, takes_newcomers)
        node.share, shares = start.share, config.data.shares(node.sites)
        if config.data.rates == "auto" and start.share != shares[0]:  # A site is told only its own share.
            shares = [(1 - start.share) / max(1, node.sites - 1)] * node.sites
            shares[node.rank - 1] = start.share
        node.wire.timed = (Drift,) if start.sync.sparse and node.may_lag else ()
        sums, examples = config.model.sums_exactly, workload.examples
        setting = Setting(shares, config.seed, start.sync.max_lag, sums=sums, examples=examples, rate=start.rate)
        return config.definition.site(node.rank, config.protocol, setting, workload.replica)

    def _digest(self, start: m.Start) -> m.Digest:
        replica = self.workload.replica
        checksums = () if start.whole else tuple(map(checksum, replica.anchor_arrays(common_segments(replica.layout))))
        return m.Digest(checksums, self._has_restored, self.node.shares_folder, *self._position, self.node.batches)

    def _open_logs(self, attempt: int) -> None:
        node, out = self.node, self.workload.out
        out.mkdir(parents=True, exist_ok=True)
        node.open_log(out, attempt)
        node.keep_record_in(out)
        node.tell_followers("log", attempt, node.log and node.log.about, node.seconds)
