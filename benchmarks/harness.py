"""What the benchmarks share: running a command once, and keeping its result in `results/`."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from mpifgm.runtime.drivers.launch import mpirun_command

HERE = Path(__file__).parent
RESULTS, EXAMPLES, IMAGES = HERE / "results", HERE.parent / "examples", HERE.parent / "docs" / "img"
LINK = shlex.quote(str(HERE / "link.sh"))
SEEDS = (0, 1, 2)
VALIDATION = 1 / 6  # of MNIST's training set; every setting is chosen on it

# glibc otherwise returns each activation's pages to the kernel, which slows every method alike by a third.
# Every process that a benchmark starts inherits this, unless it measures memory.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "1000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
os.environ.update(ALLOCATOR)

Result = dict[str, Any]


def parser(description: str | None, parts: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if parts:
        parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--data", help="a folder that holds MNIST/raw; downloaded if not given")
    parser.add_argument("--jobs", type=int, default=1, help="simulated runs at once")
    return parser


class Ledger:
    """Named results in one JSON-lines file. A name that is there is not measured again; delete it to repeat."""

    def __init__(self, name: str) -> None:
        self.path = RESULTS / f"{name}.jsonl"

    def all(self) -> dict[str, Result]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return {row["name"]: row for row in map(json.loads, lines)}

    def measure(self, name: str, method: Callable[[], Result]) -> Result:
        result = self.all().get(name)
        if result is None:
            result = {"name": name} | method() | {"processor": _processor()}
            with self.path.open("a") as file:
                file.write(json.dumps(result) + "\n")
        print(json.dumps(result), flush=True)
        return result


def _processor() -> str:
    described = Path("/proc/cpuinfo").read_text()
    return re.findall(r"model name\s*: (.*)", described)[0] + ", bfloat16" * ("avx512_bf16" in described)


def execute(
    command: Sequence[str], wrapper: str | None = None, environment: dict[str, str] | None = None
) -> tuple[str, Result]:
    """The command's output, and the bytes on the link if the wrapper prints `link bytes: N`."""
    done = subprocess.run([*shlex.split(wrapper or ""), *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr[-3000:]}")
    counted = re.search(r"link bytes: (\d+)", done.stderr)
    return done.stdout, {"link_bytes": int(counted[1])} if counted else {}


def train(
    arguments: str,
    data: str | None = None,
    wrapper: str | None = None,
    inspect: Callable[[Path], Result] | None = None,
    within: str | None = None,
    program: Sequence[str] = ("-m", "mpifgm"),
) -> Result:
    """`mpifgm run ARGUMENTS` in a scratch folder; returns its summary and what `inspect` finds there."""
    program = [sys.executable, *program]
    with tempfile.TemporaryDirectory(dir=within) as scratch:
        out = Path(scratch, "run")
        path = [f"data.path={data}"] if data else []
        _, link = execute([*program, "run", *shlex.split(arguments), *path, "--out", str(out)], wrapper)
        (summary,) = json.loads(execute([*program, "summary", str(out), "--json"])[0])
        kept = {key: value for key, value in summary.items() if key not in ("path", "config") and value}
        return kept | link | (inspect(out) if inspect else {})


def script(
    ranks: int, *words: object, wrapper: str | None = None, allocator: dict[str, str] = ALLOCATOR
) -> tuple[list[Result], Result]:
    """`python WORDS` on that many ranks: the JSON objects that it prints, and the bytes on the wrapper's link."""
    command, environment = mpirun_command(ranks) if ranks > 1 else ([], dict(os.environ))
    environment = {name: value for name, value in environment.items() if name not in ALLOCATOR} | allocator
    output, link = execute([*command, sys.executable, *map(str, words)], wrapper, environment)
    return [json.loads(found) for found in re.findall(r'{".*?}', output)], link


def in_parallel(jobs: int, method: Callable[[Any], Result], cases: Iterable[Any]) -> list[Result]:
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(method, cases))


def average(results: Iterable[Result], field: str) -> float:
    return mean(result[field] for result in results)
