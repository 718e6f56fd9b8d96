"""Which rule each of a model's tensors follows.

A buffer's type does not say how it may be merged. The mean of two pruning masks is no mask, and the sum of two queue
pointers points nowhere. So a buffer is averaged only if it is known to be a statistic, or if the user names it.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from mpifgm.compression.segments import Layout, Rule
from mpifgm.errors import Refusal

_STATISTIC = re.compile(r"(^|_)(running|moving|ema)(_|$)|(^|_)(mean|var|variance|std|avg)$|^cluster_size$")
_BATCH_COUNTER = "num_batches_tracked"
_MOST_NAMED = 3


class Rules(NamedTuple):
    """The config's patterns."""

    local: Sequence[str] = ()
    statistics: Sequence[str] = ()

    def of(self, name: str, tensor: torch.Tensor, is_buffer: bool) -> str:
        if _matches(name, self.local):
            return Rule.LOCAL
        is_real = tensor.is_floating_point()
        if not is_buffer:
            return Rule.TRAINED if is_real else Rule.STATE
        own_name, is_named = name.rpartition(".")[2], _matches(name, self.statistics)
        if is_real:
            return Rule.STATISTIC if is_named or _STATISTIC.search(own_name) else Rule.STATE
        return Rule.COUNTER if is_named or own_name == _BATCH_COUNTER else Rule.STATE

    def check(self, layout: Layout) -> None:
        """A pattern with a slip in it would share what was meant to stay."""
        names = [segment.name for segment in layout]
        for key, patterns in self._asdict().items():
            for pattern in patterns:
                if pattern != "*" and not any(_matches(name, [pattern]) for name in names):
                    raise Refusal(
                        f"{key} has the pattern {pattern!r}, which matches no tensor. The model's have names such as "
                        f"{names[0]!r} and {names[-1]!r}."
                    )


def remarks(layout: Layout) -> list[str]:
    """What happens to the tensors whose rule a user might not expect."""
    found = {
        "stay at each site": [s.name for s in layout if s.rule == Rule.LOCAL],
        "are averaged as statistics, going by their names": [
            s.name for s in layout if s.rule == Rule.STATISTIC and "running_" not in s.name
        ],
        "are not averaged, and end with one site's values (the key statistics names buffers to average)": [
            s.name for s in layout if s.rule == Rule.STATE
        ],
    }
    return [f"these tensors {what}: {some_of(names)}" for what, names in found.items() if names]


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A module's name stands for all of its tensors."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
