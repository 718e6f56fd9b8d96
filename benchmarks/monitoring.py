"""Does monitoring earn its name? A small language model on 4 simulated sites, where a fixed period should do badly.

Every method has the default sparse codec, whose bytes follow the batches and not the rounds, so they are about equal
once the link's headers are counted.
"""

import argparse
import contextlib
import io
import math
import tempfile
from pathlib import Path
from statistics import mean
from unittest import mock

from harness import SEEDS, Ledger, Result, parser

import mpifgm
from mpifgm import config as configs
from mpifgm.data.source import Source
from mpifgm.protocols import pacing
from mpifgm.runtime.drivers.simulator import Simulator

SITES, BATCHES = 4, 4800
TASK = (
    "model.hidden=64 model.heads=2 model.depth=1 data.context=32 data.batch_size=8 optimizer.lr=6e-3 "
    f"sync.codec=sparse stop.batches={BATCHES} threads=1 evaluation.every=0 checkpoint.every=0"
)
STREAMS = {
    "warm-up and decay": "optimizer.warmup=0.25 optimizer.decay=0.75 optimizer.schedule=cosine",
    "change of corpus": "",
    "unequal speeds": "data.rates=[8,4,2,1]",
}
# Config keys, and changes to the pacer.
METHODS = {"fgm": ("", {}), "monitoring off": ("", {"_SPARSE_HEADROOM": math.inf})}
PERIODS = {f"period {period}": (f"protocol.name=periodic protocol.period={period}", {}) for period in (8, 16, 32)}


def beginning_with(text: str) -> contextlib.AbstractContextManager[object]:
    """Each site reads `text` for the first half of its batches."""
    stream = Source.stream

    def switching(source: Source, schema: object, *more: int) -> object:
        other = Source(source.config.model_copy(update={"path": text}), source.seed, source.rank, SITES)
        first, second = stream(other, schema), stream(source, schema)
        return mock.Mock(examples=1, batch=lambda number: (first, second)[2 * number >= BATCHES // SITES].batch(number))

    return mock.patch.object(Source, "stream", switching)


def measure(options: argparse.Namespace, stream: str, method: str) -> Result:
    (keys, changes), summaries = (METHODS | PERIODS)[method], []
    for seed in SEEDS:
        with contextlib.ExitStack() as scope:
            for name, value in changes.items():
                scope.enter_context(mock.patch.object(pacing, name, value))
            if stream == "change of corpus":
                scope.enter_context(beginning_with(options.first_text))
            scope.enter_context(contextlib.redirect_stderr(io.StringIO()))
            out = Path(scope.enter_context(tempfile.TemporaryDirectory()))
            words = f"{TASK} {STREAMS[stream]} {keys} seed={seed} data.path={options.text}"
            assert Simulator(configs.load("gpt", words.split()), out, SITES).run() == 0
            summaries.append(mpifgm.Run(out).summary())
    means = {field: mean(summary[field] for summary in summaries) for field in ("loss", "rounds", "bytes_total")}
    return means | {"losses": [summary["loss"] for summary in summaries]}


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--text", required=True, help="a UTF-8 file")
    command_line.add_argument("--first-text", required=True, help="another, which is read before the change")
    chosen = command_line.parse_args()

    def loss(stream: str, method: str) -> float:
        return Ledger("monitoring").measure(f"{stream}: {method}", lambda: measure(chosen, stream, method))["loss"]

    best_period = min(PERIODS, key=lambda period: loss("change of corpus", period))
    for stream in STREAMS:
        for method in (*METHODS, best_period):
            loss(stream, method)
