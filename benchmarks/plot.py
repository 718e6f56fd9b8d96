"""Draws docs/img/bytes.png from the results of gpt.py and peers.py."""

import re

from gpt import curves
from harness import IMAGES, Ledger, average
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

OURS, PEER = "tab:blue", "dimgray"
COLOURS = {"mpifgm": OURS, "SparseLoCo": "tab:orange", "torchft's DiLoCo": "tab:green", "DDP": PEER}
LENET = {
    "mpifgm": r"mpifgm seed=\d slow",
    "PowerSGD, rank 1": r"powersgd --setting 1 .* --seed \d",
    "PowerSGD, rank 2": r"powersgd --setting 2 .* --seed \d",
    "Periodic averager": r"averager .* --seed \d",
    "DDP": r"ddp .* --seed \d",
}

figure = Figure(figsize=(11, 4.2), layout="constrained")
text, images = figure.subplots(1, 2)
for label, curve in curves().items():
    _, sizes, losses = zip(*curve, strict=True)
    text.plot(sizes, losses, ".-", color=COLOURS[label])
    place = {
        "xytext": (3, -20),
        "textcoords": "offset points",
        "ha": "right" if label == "mpifgm" else "left",
        "color": COLOURS[label],
    }
    text.annotate(f"{label}\n{losses[-1]:.3f}", (sizes[-1], losses[-1]), fontsize=9, **place)
text.set(xlim=(1e6, 6e10), ylim=(1.36, None), ylabel="held-out loss")
text.set_title("A GPT from scratch, 4 sites: each run's whole curve, one seed", loc="left", fontsize=10)

for label, pattern in LENET.items():
    results = [result for name, result in Ledger("peers").all().items() if re.fullmatch(pattern, name)]
    size, accuracy = average(results, "link_bytes"), average(results, "accuracy")
    scores, colour = [result["accuracy"] for result in results], COLOURS.get(label, PEER)
    images.vlines(size, min(scores), max(scores), colour, alpha=0.4)
    images.plot(size, accuracy, "o", color=colour)
    images.annotate(label, (size, accuracy), (7, -9), textcoords="offset points", fontsize=9, color=colour)
images.set(xlim=(1e6, 6e10), ylabel="test accuracy")
images.yaxis.set_major_formatter(PercentFormatter(1, 1))
images.set_title("LeNet on MNIST, 4 sites: the mean and range of three seeds", loc="left", fontsize=10)

for axes in (text, images):
    axes.set(xscale="log", xlabel="bytes sent")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
figure.savefig(IMAGES / "bytes.png", dpi=110)
