"""The seconds to DDP's loss against the speed of the link."""

from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

from race.timing import LINKS
from race.tuning import Reached

_TITLES = {"gpt": "A GPT of 5M parameters, from scratch", "fine-tune": "A fine-tune of MiniLM, 23M parameters"}
_LIMITS = {"DDP, no limit": "--", "One site": ":"}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31")
_SHOWN_SECONDS = 3000
_BITS = ticker.EngFormatter("bit/s")


def draw(tables: dict[str, dict[str, list[Reached]]], file: Path) -> None:
    figure, speeds = Figure((10, 4.2), layout="constrained"), [link.megabits for link in LINKS]
    for axes, (work, rows) in zip(figure.subplots(1, len(tables), sharey=True), tables.items(), strict=True):
        colours = iter(_COLOURS)
        for name, row in rows.items():
            seconds = [each.value for each in row]
            if name in _LIMITS:
                axes.axhline(seconds[0], color="0.3", linestyle=_LIMITS[name], linewidth=1, label=name)
                continue
            colour, width, order = ("#d55e00", 3, 4) if name == "mpifgm" else (next(colours), 1.2, 2)
            axes.plot(speeds, seconds, color=colour, linewidth=width, label=name, zorder=order)
            for speed, each in zip(speeds, row, strict=True):
                marker, fill = ("^", "white") if each.is_bound else ("o", colour)
                axes.plot(speed, each.value, marker, color=colour, markerfacecolor=fill, markersize=5, zorder=order)
        axes.set(xscale="log", yscale="log", title=_TITLES[work], xlabel="The link, and its round trip")
        axes.set_xticks(speeds, [f"{_BITS(1e6 * link.megabits)}\n{1000 * link.round_trip:g} ms" for link in LINKS])
        axes.set_yticks([30, 100, 300, 1000, 3000])
        axes.set_ylim(20, _SHOWN_SECONDS)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f} s"))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    axes.plot([], [], "^", color="0.3", markerfacecolor="white", label="At least this long")
    figure.axes[0].set_ylabel("Time to reach DDP's loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)
