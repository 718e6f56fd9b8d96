"""Draws docs/img/accuracy-bytes.png from the results of peers.py and synchronisation.py."""

import re

from harness import IMAGES, Ledger, average
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

SIMULATED = r"( seed=\d)? --sites 4 --simulate"
# Label, ledger, which results to average, and where the label goes.
METHODS = [
    ("DDP", "peers", r"ddp .* --seed \d", (7, -3)),
    ("PowerSGD, rank 2", "peers", r"powersgd --setting 2 .* --seed \d", (6, -3)),
    ("PowerSGD, rank 1", "peers", r"powersgd --setting 1 .* --seed \d", (6, -4)),
    ("PyTorch's averager", "peers", r"averager .* --seed \d", (6, 4)),
    ("FGM (the default)", "peers", r"mpifgm seed=\d", (6, -11)),
    ("periodic", "synchronisation", r"mnist protocol.name=periodic protocol.period=\d+" + SIMULATED, (7, 0)),
    *(
        (name, "synchronisation", rf"mnist protocol.name={name}( protocol.period=\d+)?{SIMULATED}", (across, -3))
        for name, across in (("gm", -21), ("fda", -21), ("dms", 7), ("async", 7), ("consensus", 7))
    ),
    ("diloco", "synchronisation", "diloco" + SIMULATED, (7, -3)),
]

axes = Figure(figsize=(7.5, 4.4), layout="constrained").subplots()
for label, ledger, pattern, offset in METHODS:
    results = [result for name, result in Ledger(ledger).all().items() if re.fullmatch(pattern, name)]
    if not results:
        continue
    ours = "bytes_total" in results[0]
    size = average(results, "link_bytes" if "link_bytes" in results[0] else "bytes_total")
    accuracy, colour = average(results, "accuracy"), "tab:blue" if ours else "tab:orange"
    axes.vlines(size, *(extreme(result["accuracy"] for result in results) for extreme in (min, max)), colour, alpha=0.4)
    axes.plot(size, accuracy, "o", color=colour, markerfacecolor=colour if len(results) > 1 else "white")
    axes.annotate(label, (size, accuracy), offset, textcoords="offset points", fontsize=9, color=colour)

axes.set(xscale="log", xlim=(2e6, 3e10), xlabel="bytes sent", ylabel="test accuracy")
axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
axes.yaxis.set_major_formatter(PercentFormatter(1, 1))
axes.spines[["top", "right"]].set_visible(False)
axes.grid(alpha=0.25)
axes.set_title(
    "LeNet on augmented MNIST, 4 sites, 2,000 batches: mpifgm (blue) and PyTorch (orange)\n"
    "Filled: three seeds, bytes on the link. Hollow: one simulated seed, without TCP's overhead.",
    loc="left",
    fontsize=10,
)
axes.figure.savefig(IMAGES / "accuracy-bytes.png", dpi=120)
