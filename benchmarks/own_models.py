"""Users' own data and models.

table     a table from a config that names only the file (--table), on 4 sites under mpirun
memory    a site's memory for that table repeated ten times, as one of 4 and of 32 sites
resnet    ResNet-18 through `join` on 2 sites, against plain training on the same examples
gpt2      examples/finetune_gpt2.py on --text, with the defaults and with uncompressed averaging
"""

import argparse
import hashlib
import json
import sys
import tempfile
import tracemalloc
from pathlib import Path

from harness import Ledger, Result, execute, parser, train

import mpifgm
from mpifgm.data.config import DataConfig
from mpifgm.data.source import Source
from mpifgm.data.table.reader import Table
from mpifgm.runtime.drivers.launch import mpirun_command

LEDGER = Ledger("own_models")
HERE = Path(__file__).parent
GPT2_STEPS = 40
UNCOMPRESSED = "[protocol]\nname = 'periodic'\nperiod = {}\n[sync]\nbits = 32\nlow_rank = 0\nmomentum = 0\nmax_lag = 0"


def table(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "a.toml").write_text(f"data.name = 'table'\ndata.path = '{Path(options.table).resolve()}'")
        LEDGER.measure("table", lambda: train(f"{scratch}/a.toml --sites 4"))


def memory(options: argparse.Namespace) -> None:
    def kept(path: Path, sites: int) -> Result:
        config = DataConfig(name="table", path=str(path))
        tracemalloc.start()
        source = Source(config, 0, 1, sites)
        stream = source.stream(Table.agree({1: source.summary()}, config))
        del source
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {"rows": stream.examples, "held_bytes": held, "peak_bytes": peak}

    with tempfile.TemporaryDirectory() as scratch:
        for copies, sites in ((1, 4), (10, 4), (10, 32)):
            (path := Path(scratch, "a.csv")).write_text(Path(options.table).read_text() * copies)
            LEDGER.measure(f"memory copies={copies} sites={sites}", lambda path=path, sites=sites: kept(path, sites))


def script(ranks: int, *words: str) -> tuple[list[Result], Result]:
    """The JSON lines that a script prints, and its run's summary if it made one."""
    command, environment = mpirun_command(ranks) if ranks > 1 else ([], None)
    with tempfile.TemporaryDirectory() as out:
        output = execute([*command, sys.executable, *words, "--out", out], environment=environment)[0]
        printed = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
        if ranks == 1:
            return printed, {}
        run = mpifgm.Run(out)
        summary = {field: run.summary()[field] for field in ("rounds", "bytes_total", "train_seconds")}
        spent = run.table("batches", 1)[["compute_seconds", "transfer_seconds"]].diff().median()
        return printed, summary | {"step_seconds": spent.iloc[0], "monitoring_seconds": spent.iloc[1]}


def resnet(options: argparse.Namespace) -> None:
    def one(ranks: int) -> Result:
        printed, summary = script(ranks, str(HERE / "resnet_loop.py"), *["--data", options.data] * bool(options.data))
        return summary | printed[0] | {"identical": len({line["digest"] for line in printed}) == 1}

    LEDGER.measure("resnet joined", lambda: one(3))
    LEDGER.measure("resnet plain", lambda: one(1))


def gpt2(options: argparse.Namespace) -> None:
    def one(*more: str) -> Result:
        example = str(HERE.parent / "examples/finetune_gpt2.py")
        printed, summary = script(3, example, options.text, f"--steps={GPT2_STEPS}", "--batch-size=2", *more)
        return summary | printed[0]

    text = hashlib.sha256(Path(options.text).read_bytes()).hexdigest()[:8]  # losses compare only on one text
    rounds = LEDGER.measure(f"gpt2 defaults text={text}", one)["rounds"]
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print(UNCOMPRESSED.format(GPT2_STEPS // rounds + 1), file=config, flush=True)
        LEDGER.measure(f"gpt2 uncompressed text={text}", lambda: one("--config", config.name))


PARTS = {"table": table, "memory": memory, "resnet": resnet, "gpt2": gpt2}

if __name__ == "__main__":
    command_line = parser(__doc__, PARTS)
    command_line.add_argument("--table", help="a CSV file without a header, such as UCI's spambase.data")
    command_line.add_argument("--text", help="a text file")
    chosen = command_line.parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
