"""The figures of a report. Long tables are subsampled first, so a figure's size does not grow with its run."""

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, PercentFormatter

from mpifgm.records.files import BYTE_COLUMNS, TIME_COLUMNS
from mpifgm.records.reader import Run
from mpifgm.report.summary import differing_keys, has_repeated_rows, in_plain_words, measure_of, name_of, results_of
from mpifgm.settings import EXTERNAL

Named = tuple[str, Figure]

_POINTS = 600
_MOST_LINES, _MOST_RANKS = 12, 64
_LONGEST_LABEL = 90
_TIME_COLOURS = np.array([(0.20, 0.45, 0.70), (0.95, 0.60, 0.15), (0.90, 0.90, 0.90)])
_TIME_NAMES = ("computing", "exchanging", "waiting")
_BYTES = EngFormatter(unit="B")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a dollar sign in a user's value is a dollar sign
    "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25,
    "legend.fontsize": 8, "legend.frameon": False, "font.size": 9,
}  # fmt: skip


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(6.4, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    return axes


def _done(title: str, axes: Axes, beside: bool = False) -> Named:
    for axis in (axes.xaxis, axes.yaxis):
        label = axis.get_label_text()
        if "bytes" in label or "accuracy" in label:
            axis.set_major_formatter(_BYTES if "bytes" in label else PercentFormatter(1))
        elif axis.get_scale() == "log":
            axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    handles, labels = axes.get_legend_handles_labels()
    if handles and beside:
        columns = min(4, max(1, _LONGEST_LABEL // (4 + max(map(len, labels)))))
        axes.figure.legend(handles, list(map(_short, labels)), loc="outside lower center", ncols=columns)
    elif handles:
        axes.legend()
    axes.set_title(title, loc="left")
    assert isinstance(axes.figure, Figure)
    return title, axes.figure


def of_one_run(run: Run) -> Iterator[Named]:
    progress, evaluations = run.table("progress", most=_POINTS), run.table("evaluations", most=_POINTS)
    sites = np.unique(np.linspace(1, run.sites, min(run.sites, _MOST_RANKS)).round().astype(int))
    batches = {site: table for site in sites if len(table := run.table("batches", run.rank_of(site), 4 * _POINTS))}
    summary, events = run.summary(), run.table("events")
    kept = events.loc[events["kind"] == "kept", "batches"].tolist()
    if measure := measure_of(summary["by_site"]):
        yield _by_site(summary["by_site"], measure)
    if len(validated := events[events["kind"] == "validation"]):
        axes = new_axes("batches, all sites", "loss on the validation rows")
        axes.plot(validated["batches"], validated["value"], ".-", label="shared model")
        for batch in kept:
            axes.axvline(batch, color="tab:green", linestyle=":", label=f"the model that was kept, of batch {batch:,}")
        yield _done("Validation", axes)
    yield from _logged(run.table("metrics", 0).query("site > 0"))
    for column in () if run.config["model"]["name"] == EXTERNAL else ("accuracy", "loss"):
        axes = new_axes("batches, all sites", column)
        if batches and not progress.empty and not has_repeated_rows(summary):
            rank, site = next(iter(batches.items()))
            smooth = site[column].rolling(max(1, len(site) // 50), min_periods=1).mean()
            position = np.interp(site["seconds"], progress["seconds"], progress["batches"])
            axes.plot(position, smooth, color="0.6", linewidth=1, label=f"site {rank}, before learning each batch")
        course = evaluations.iloc[:-1] if kept else evaluations
        axes.plot(course["batches"], course[column], "o-", markersize=3, label="shared model, held out")
        if kept and len(evaluations):
            axes.plot(kept[-1], evaluations[column].iloc[-1], "*", color="tab:green", markersize=12, label="kept")
        yield _done(column.capitalize(), axes)
    if recall := summary["metrics"].get("recall") if run.config["model"]["name"] != EXTERNAL else None:
        yield _recall(recall)
    if len(savings := _subsampled(events[events["kind"] == "saving"], _POINTS)):
        yield _saving(savings, events)

    axes = new_axes("batches, all sites", "bytes so far")
    if kinds := [column for column in BYTE_COLUMNS if progress[column].any()]:
        labels = [in_plain_words(kind).lower() for kind in kinds]
        # The last round comes after the last batch, so each count is drawn from the row before it.
        by_batch = progress.groupby("batches")[kinds].last()
        axes.stackplot(by_batch.index, by_batch.T, labels=labels, step="pre")
    yield _done("Bytes by kind", axes)
    protocol = run.config["protocol"]
    if protocol["name"] == "fgm" and protocol["threshold"] != "auto" and (events["kind"] == "subround").any():
        yield _psi(events)
    if batches:
        yield _timeline(batches)
    elif len(spent := run.time_by_site()):
        yield _time_in_all(spent.iloc[:_MOST_RANKS])


def _by_site(sites: list[Any], measure: str) -> Named:
    axes, sites = new_axes(f"{name_of(measure)} on the site's own held-out rows", ""), sites[: 2 * _MOST_LINES]
    places = np.arange(len(sites))[::-1]
    together = np.array([results_of(site).get(measure) for site in sites], float)
    alone = np.array([results_of(site["alone"]).get(measure) for site in sites], float)
    axes.hlines(places, alone, together, "0.7")
    if np.isfinite(alone).any():
        axes.plot(alone, places, "o", color="0.4", fillstyle="none", markersize=9, label="trained alone")
    axes.plot(together, places, "o", label="trained together")
    sizes = (f"\n{site['examples']:,} examples" if site["examples"] else "" for site in sites)
    axes.set_yticks(places, [site["name"][:30] + size for site, size in zip(sites, sizes, strict=True)])
    axes.set_ylim(-0.5, len(sites) - 0.5)
    return _done("Each site's result", axes, beside=True)


def _saving(savings: pd.DataFrame, events: pd.DataFrame) -> Named:
    axes = new_axes("batches, all sites", "times less than DDP, in each round")
    axes.plot(savings["batches"], savings["value"], linewidth=1)
    axes.set_ylim(bottom=0)
    for batch in events.loc[events["kind"] == "starved", "batches"]:
        axes.axvline(batch, color="tab:red", linestyle=":", label="starved from here")
    return _done("How much was sent", axes)


def _logged(metrics: pd.DataFrame) -> Iterator[Named]:
    """What a user's loop logged, a figure for each name."""
    for name, rows in list(metrics.groupby("name", sort=False))[: 2 * _MOST_LINES]:
        axes = new_axes("batches, all sites", "value")
        for site, own in list(rows.groupby("site"))[:_MOST_LINES]:
            own = _subsampled(own, _POINTS)
            style: dict[str, Any] = _style(len(axes.lines)) | {"marker": "." * (len(own) < 30), "linewidth": 1}
            axes.plot(own["batches"], own["value"], label=f"site {site}", **style)
        yield _done(f"Logged: {name}", axes)


def _recall(by_class: dict[str, float]) -> Named:
    axes = new_axes("held-out accuracy within the class", "")
    worst = sorted(by_class, key=by_class.__getitem__)[: 2 * _MOST_LINES][::-1]
    axes.barh(range(len(worst)), [by_class[name] for name in worst], tick_label=[name[:30] for name in worst])
    axes.bar_label(axes.containers[0], fmt="{:.0%}", padding=-28, color="white")  # type: ignore[arg-type]
    axes.set_xlim(0, 1)
    axes.grid(False, axis="y")
    return _done("Recall" + " (the worst classes)" * (len(worst) < len(by_class)), axes)


def _psi(events: pd.DataFrame) -> Named:
    axes = new_axes("batches, all sites", "ψ at each poll")
    polls = _subsampled(events[events["kind"].isin(["subround", "spent"])], 4 * _POINTS)
    axes.plot(polls["batches"], polls["value"], ".-", markersize=2, linewidth=0.7, label="ψ")
    for kind, colour, height in (("round", "tab:red", 0.06), ("rebalance", "tab:green", 0.03)):
        if len(at := _subsampled(events[events["kind"] == kind], _POINTS)):
            axes.vlines(at["batches"], 0, height, colour, transform=axes.get_xaxis_transform(), label=kind)
    return _done("ψ, rounds and rebalances", axes)


def _timeline(batches: dict[Any, pd.DataFrame]) -> Named:
    """Each cell blends the colours of what that site spent the time on. White is after its last batch."""
    axes = new_axes("seconds", "site")
    start = min(table["seconds"].iloc[0] for table in batches.values())
    edges = np.linspace(start, max(start + 1e-3, *(table["seconds"].iloc[-1] for table in batches.values())), 200)
    image = np.ones((len(batches), len(edges) - 1, 3))
    for row, table in enumerate(batches.values()):
        totals = table[list(TIME_COLUMNS)].diff().clip(lower=0).fillna(0).cumsum()  # they restart at a resume
        spent = np.diff([np.interp(edges, table["seconds"], totals[column]) for column in TIME_COLUMNS]).T
        active = spent.sum(1) > 0
        image[row, active] = spent[active] / spent[active].sum(1, keepdims=True) @ _TIME_COLOURS
    axes.imshow(image.clip(0, 1), aspect="auto", interpolation="nearest", extent=(edges[0], edges[-1], len(image), 0))
    ticks = np.arange(len(batches))[:: -(-len(batches) // 16)]
    axes.set_yticks(ticks + 0.5, [str(list(batches)[tick]) for tick in ticks])
    axes.grid(False)
    keys = [Patch(color=tuple(c), label=name) for c, name in zip(_TIME_COLOURS, _TIME_NAMES, strict=True)]
    axes.figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return _done("Where each site's time went", axes)


def _time_in_all(spent: pd.DataFrame) -> Named:
    """Rank 0's log has only each site's totals."""
    axes, left = new_axes("seconds", "site"), np.zeros(len(spent))
    for column, colour, name in zip(spent, _TIME_COLOURS, _TIME_NAMES, strict=True):
        axes.barh(spent.index.map(str), spent[column], left=left, color=tuple(colour), label=name)
        left += spent[column].to_numpy()
    axes.invert_yaxis()
    axes.grid(False)
    return _done("Where each site's time went", axes, beside=True)


def of_many_runs(runs: Sequence[Run], summaries: Sequence[dict[str, Any]]) -> Iterator[Named]:
    settings = pd.DataFrame(differing_keys(summaries), index=range(len(runs)), dtype=object)
    results = pd.DataFrame(summaries).astype({"accuracy": float})
    results["threshold"] = pd.to_numeric([run.config["protocol"].get("threshold") for run in runs], errors="coerce")
    for x, y, title in (
        ("sites", "accuracy", "Accuracy against sites"),
        ("sites", "bytes_total", "Bytes against sites"),
        ("threshold", "bytes_total", "Bytes against threshold"),
        ("sites", "rounds", "Rounds against sites"),
    ):
        if results[x].nunique() > 1:
            axes = new_axes(x, y)
            groups = results.groupby(_labels(settings, ("seed", x, f"protocol.{x}")), sort=False)
            for label, group in list(groups)[:_MOST_LINES]:
                if len(means := group.groupby(x)[y].mean().dropna()):
                    axes.plot(means, "o-", markersize=4, label=label, **_style(len(axes.lines)))
            axes.set(xscale="log", yscale="linear" if y == "accuracy" else "log")
            axes.set_xticks(results[x].dropna().unique())
            yield _done(title + _first_of(groups.ngroups), axes, beside=True)

    labels = _labels(settings, ("seed",))
    distinct = labels.drop_duplicates()
    for table, y, title in (
        ("progress", "bytes_total", "Bytes as the run goes"),
        ("evaluations", "accuracy", "Accuracy as the run goes"),
    ):
        axes = new_axes("batches, all sites", y)
        for number, (index, label) in enumerate(zip(distinct.index[:_MOST_LINES], distinct, strict=False)):
            rows = runs[index].table(table, most=_POINTS)
            marker = "." * (len(rows) < 30)
            axes.plot(rows["batches"], rows[y], marker=marker, linewidth=1.2, label=label, **_style(number))
        for point in {run.config["data"].get("drift_at") for run in runs} - {None}:
            axes.axvline(point, color="0.5", linestyle=":")
        yield _done(title + _first_of(len(distinct)), axes, beside=True)

    axes = new_axes("bytes_total", "accuracy")
    for protocol, group in results[results["bytes_total"] > 0].groupby("protocol"):
        axes.scatter(group["bytes_total"], group["accuracy"], 18, label=protocol)
    axes.set_xscale("log")
    yield _done("Accuracy against bytes", axes)
    if "seed" in settings:
        axes = new_axes("accuracy", "")
        shown = labels.isin(distinct[: 2 * _MOST_LINES])
        axes.scatter(results["accuracy"][shown], labels[shown].map(_short), 18, alpha=0.6)
        axes.tick_params(axis="y", labelsize=7)
        yield _done("Spread over seeds" + _first_of(len(distinct), 2 * _MOST_LINES), axes)


def _labels(settings: pd.DataFrame, apart_from: Sequence[str]) -> pd.Series:
    """Names each run by the protocol, and then by only as many keys as tell the settings apart."""
    texts = settings.drop(columns=list(apart_from), errors="ignore").map(lambda v: "" if v is None else str(v))
    labels = pd.Series("", settings.index)
    for key in sorted(map(str, texts), key=lambda key: not key.endswith(".name")):
        if (texts[key].groupby(labels).nunique() > 1).any():
            prefix = "" if key.endswith(".name") else f"{key.split('.')[-1]}="
            labels += texts[key].map(lambda text, prefix=prefix: text and f", {prefix}{text}")
    return labels.map(lambda label: label.removeprefix(", ").lstrip("_") or "all runs")


def _short(label: object) -> str:
    text = str(label)
    return text if len(text) <= _LONGEST_LABEL else f"{text[:30]}…{text[30 - _LONGEST_LABEL :]}"


def _style(number: int) -> dict[str, Any]:
    return {"color": matplotlib.colormaps["Paired"]((2 * number + 1 + number // 6) % 12)}


def _first_of(count: int, most: int = _MOST_LINES) -> str:
    return f" (the first {most} of {count} settings)" if count > most else ""


def _subsampled(table: pd.DataFrame, most: int) -> pd.DataFrame:
    return table.iloc[:: max(1, len(table) // most)]
