"""The race to DDP's loss. It needs root and an otherwise idle machine. With --all-peers it also needs:

pip install torchft hivemind 'opentelemetry-sdk==1.44.*' 'opentelemetry-exporter-otlp-proto-http==1.44.*' 'protobuf>=7'
"""

import compileall
import contextlib
import itertools
import sys
from pathlib import Path

from harness import IMAGES, parser

import mpifgm
from race import figure, timing, tuning, works
from race.timing import LINKS
from race.tuning import OURS, PEERS, Reached

_NEAR = 2
_BESIDE_THE_CLOCK = ("steps", "processor_seconds")
_CLOSEST = ("SparseLoCo", "DDP, 16 bits")


def table_of(work: str) -> tuple[dict[str, list[Reached]], list[str]]:
    """Each method's seconds on each link, and some lines about them."""
    rows, lines = {"mpifgm": [timing.ours(work, link) for link in LINKS]}, []
    for peer in peers:
        seconds, entries = zip(*(timing.best_of(work, peer, link) for link in LINKS), strict=True)
        rows[peer] = list(seconds)
        lines.append(f"{peer} ran as: {'; '.join(map(str, entries))}")
        for field in _BESIDE_THE_CLOCK:
            lines.append(f"{peer}, {field}: " + " ".join(f"{timing.found(work, e, field).value:.0f}" for e in entries))
    for field in _BESIDE_THE_CLOCK:
        lines.append(f"mpifgm, {field}: " + " ".join(f"{timing.ours(work, link, field).value:.0f}" for link in LINKS))
        lines += [f"{name}, {field}: {each.value:.0f}" for name, each in timing.limits(work, field).items()]
    rows |= {name: [seconds] * len(LINKS) for name, seconds in timing.limits(work).items()}
    return rows, lines + _estimates(work, rows["DDP, 16 bits"])


def repeat(work: str, lap: int) -> None:
    """The limits run again, and so does each method that is near the winner on a link."""
    rows, _ = table_of(work)
    with timing.lap(lap):
        timing.limits(work)
        for column, link in enumerate(LINKS):
            timing.ours(work, link)
            winner = min(rows[name][column].value for name in ("mpifgm", *peers))
            for peer in peers:
                if rows[peer][column].value < _NEAR * winner:
                    timing.best_of(work, peer, link)


def _estimates(work: str, ddp: list[Reached]) -> list[str]:
    """What the summary and the plan say, over what was measured, for as many batches as DDP trains."""
    steps, lines = works.WORKS[work].steps, []
    alone = timing.whole(work, tuning.ALONE, timing.UNLIMITED, steps)
    one_site = alone["seconds"] + steps * alone["step_seconds"]
    for link, (under_ddp, _) in zip(LINKS, ddp, strict=True):
        run = timing.whole(work, OURS, link, steps)
        measured = {"seconds": run["seconds"], "one_site_seconds": one_site, "ddp_seconds": under_ddp}
        for name, said in (("summary", run["time"]), ("plan", timing.planned(work, link)["time"])):
            lines.append(f"{link}, {name}: " + ", ".join(f"{key} {said[key] / measured[key]:.2f}" for key in measured))
        speed = timing.plain(work)["step_seconds"] / run["step_seconds"]
        computing = run["spent"]["compute_seconds"] / sum(run["spent"].values())
        lines.append(f"{link}: a site's speed is {speed:.2f}, and it computes for {computing:.2f} of its time")
    return lines


command_line = parser(__doc__)
command_line.add_argument("--laps", type=int, default=2, help="how often the close contests are run")
command_line.add_argument("--all-peers", action="store_true", help="also DiLoCo, hivemind and PowerSGD")
chosen = command_line.parse_args()
laps, peers = chosen.laps, [peer for peer in PEERS if chosen.all_peers or peer in _CLOSEST]
compileall.compile_dir(Path(mpifgm.__file__).parent, quiet=1)  # The peers were compiled when they were installed.
with contextlib.redirect_stdout(sys.stderr):
    for lap, work in itertools.product(range(2, laps + 1), works.WORKS):
        repeat(work, lap)
    tables = {work: table_of(work) for work in works.WORKS}
for work, (rows, lines) in tables.items():
    print(f"\n| {work}, to a loss of {tuning.goal(work):.3f} | {' | '.join(map(str, LINKS))} |")
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{'over ' * each.is_bound}{each.value:,.0f}" for each in row) + " |")
    print(*lines, sep="\n")
figure.draw({work: rows for work, (rows, _) in tables.items()}, IMAGES / "race.png")
