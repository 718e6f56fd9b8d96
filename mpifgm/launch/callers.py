"""Which line of a launched script has called, and what its own collectives cost."""

import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from rich.filesize import decimal

from mpifgm.errors import Refusal
from mpifgm.runtime.node import say

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
_SHARDING = {
    "torch.distributed.fsdp": "FSDP",
    "torch.distributed.tensor": "FSDP or tensor parallelism",
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "deepspeed": "DeepSpeed",
}
_HEADER, _WORTH_SAYING = 24, 100_000  # bytes
_RECURRING = 20  # A line that has been called this often is part of the loop.


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def sharding_refusal(name: str) -> Refusal:
    return Refusal(
        f"The script uses {name}, which splits one model over all the sites, and would need a fast link between them. "
        "Use DistributedDataParallel with a plain optimiser, or shard within each site by calling mpifgm.join."
    )


def refuse_sharding() -> None:
    for frame in frames():
        for package, name in _SHARDING.items():
            if frame.f_globals.get("__name__", "").startswith(package):
                raise sharding_refusal(name)


class Costs:
    def __init__(self) -> None:
        self.total, self._has_warned = 0, False
        self._bytes, self._calls = Counter[str](), Counter[str]()

    def add(self, sizes: list[int]) -> None:
        """These are the sizes of every rank's part."""
        size, line = sum(sizes) + 2 * _HEADER, _line_here()
        self.total += size
        self._bytes[line] += size
        self._calls[line] += 1

    def warn(self, ours: int, is_over: bool = False) -> None:
        """`ours` is all else that the site has sent and received."""
        if self._has_warned or self.total < max(ours, _WORTH_SAYING):
            return
        line, size = self._bytes.most_common(1)[0]
        if is_over or self._calls[line] >= _RECURRING:
            self._has_warned = True
            say(
                f"warning: the script's own collectives have cost this site {decimal(self.total)}, and mpifgm "
                f"{decimal(ours)}. The dearest is at {line}, with {decimal(size)}. Call it less often, or on less"
            )


def _line_here() -> str:
    """The script's own line, and the library's if one has made the call."""
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames()]
    lines = [line for line in lines if not line[0].startswith(_PLUMBING)] or lines
    own = next((line for line in lines if not line[0].startswith(_INSTALLED)), lines[0])
    return f"{own[0]}:{own[1]}" + ("" if own == lines[0] else f" (through {lines[0][0]}:{lines[0][1]})")
