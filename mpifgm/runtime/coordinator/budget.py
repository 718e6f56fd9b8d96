"""The part of `sync.budget` that the runtime keeps for its own messages."""

from mpifgm.compression.segments import Layout
from mpifgm.errors import Refusal
from mpifgm.protocols.base import Budget
from mpifgm.protocols.pacing import Pacer, largest_round
from mpifgm.runtime.coordinator.hub import Hub

# Upper bounds, in bytes.
_PER_MESSAGE = 48
_PER_SITE = 8_000  # start-up, at most a hundred progress reports, and the ending
_PER_SEGMENT = 100
_PER_TICK = 14
_MARGIN = 0.005  # for heartbeats and checkpoints, which go by the clock


class Allowance:
    """A fixed estimate, so that deterministic runs stay so; the true count takes over if it is larger."""

    def __init__(
        self, hub: Hub, layout: Layout, largest_message: int, sends_model_file: bool, batches: int | None
    ) -> None:
        self._hub, self._layout, self.sends_model_file = hub, layout, sends_model_file
        total, self._batches = hub.config.sync.budget_bytes, batches or 0
        if total is not None and not batches:
            raise Refusal("sync.budget needs a run of known length. Give join total_steps, or set stop.batches.")
        self.budget = None if total is None else Budget(total, largest_message, _PER_MESSAGE, self._runtime_bytes)
        self.pacer: Pacer | None = None  # the coordinator's, which is built from `budget`

    def check(self) -> None:
        if self.budget and self.pacer:
            least = self._runtime_bytes() + largest_round(self.pacer.setting)
            if least > self.budget.bytes:
                raise Refusal(
                    f"sync.budget = {self._hub.config.sync.budget} cannot cover what has been sent, the start and one "
                    f"final synchronisation of this model. Allow at least {least * 1.01 / 1e6 + 0.005:.2f}MB, "
                    "or compress more."
                )

    def _runtime_bytes(self) -> int:
        assert self.budget and self.pacer
        hub, config = self._hub, self._hub.config
        model = sum(segment.size * (4 if segment.anchor_dtype == "float32" else 8) for segment in self._layout)
        reserve = int(_MARGIN * self.budget.bytes) + hub.sites * _PER_SITE
        reserve += 2 * model if self.sends_model_file and hub.log else 0  # tied tensors are stored twice
        tick = _PER_TICK if config.timing != "free" else 0
        start = hub.sites * (_PER_SITE + _PER_SEGMENT * len(self._layout) + (model if config.data.warmup else 0))
        unaccounted = sum(hub.byte_counts()) - self.pacer.spent
        if not tick and self.pacer.clock:
            # Estimates of small messages are well above their size. The last step may have yet to be counted.
            return reserve + unaccounted + self.pacer.round_cost
        return (
            reserve
            + max(start + tick * hub.members.batches, unaccounted)
            + tick * (self._batches - hub.members.batches)
        )
