"""Summaries of runs as text, JSON or CSV, with each site's result beside its result alone."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from mpifgm.escaping import printable, write_csv
from mpifgm.learning.score import gain_of, leading_measure
from mpifgm.settings import flatten

Summary = Mapping[str, Any]

_IF_ANY = ("bytes_peer", "subrounds", "rebalances", "sync.starved")
_WORDS = {
    "status": "Status", "stop_reason": "Why it ended", "lost_sites": "Sites that were lost", "protocol": "Protocol",
    "sites": "Sites", "parameters": "Parameters", "batches": "Batches, at all sites", "rounds": "Rounds",
    "subrounds": "Allowances of drift that were dealt", "rebalances": "Rounds that were rebalanced",
    "bytes_up": "Updates from the sites", "bytes_down": "Steps to the sites", "bytes_peer": "Models between sites",
    "bytes_control": "Monitoring, and a script's own exchanges", "bytes_runtime": "Start-up, progress and scores",
    "bytes_total": "All traffic", "accuracy": "Held-out accuracy", "loss": "Held-out loss",
    "training_loss": "Loss of the last batches",
    "prequential_accuracy": "Accuracy on each batch, before learning it",
    "shared_prequential_accuracy": "The same, by the shared model", "seconds": "Time in all",
    "train_seconds": "Time from the first batch to the last", "waiting_share": "Share of that time not spent training",
    "sync.codec": "Codec", "sync.saving": "Times less traffic than DDP", "sync.limited_by": "What limited the traffic",
    "sync.starved": "Starved of bytes",
}  # fmt: skip
_SHOWN_APART = ("config", "by_site", "time", "warnings")
RESULTS = ("batches", "rounds", "bytes_total", "accuracy", "train_seconds")  # A table of several runs has these.
_MOST_SITES = 40
_MOST_CLASSES = 10  # of the worst, whose recall is shown
Site = Mapping[str, Any]
_NAMES = {"auc": "AUC", "rmse": "RMSE"}


def shown(field: str, value: Any) -> str:
    if value is None or value == []:
        return "-"
    if field.startswith("metrics."):
        return f"{value:.4g}"
    if field == "sync.saving":
        return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
    if field.startswith("bytes"):
        return decimal(round(value))
    if field.endswith(("accuracy", "_share")):
        return f"{value:.2%}"
    if field.endswith("seconds"):
        return f"{value:,.1f} s"
    return f"{value:,}" if type(value) is int else f"{value:.4g}" if isinstance(value, float) else str(value)


def headline(summary: Summary) -> str:
    scores = [f"{name} {shown(name, summary[name])}" for name in ("accuracy", "loss") if summary[name] is not None]
    result = f"Held-out {' and '.join(scores)}" if scores else f"{summary['batches']:,} batches"
    saving = summary["sync"]["saving"] or 0
    against = f", which is {saving:,.0f} times less than DDP would send" if saving >= 2 else ""
    starved = " The run was starved of bytes, so the model may be poor." if summary["sync"]["starved"] else ""
    time = summary["time"]
    # DDP's estimate leaves out latency, and all of a link that is too fast to time.
    others = {"one_site_seconds": "one site about {}", "ddp_seconds": "DDP on this link {} or more"}
    estimates = [text.format(duration(time[key])) for key, text in others.items() if time[key] and summary["sites"] > 1]
    # The run has trained no other model, so it cannot say that its batches were worth as much as theirs.
    beside = f" As many batches would take {', and '.join(estimates)}; their models may differ." if estimates else ""
    traffic = f"The traffic was {shown('bytes', summary['bytes_total'])}{against}."
    return f"{result}, in {duration(time['seconds'])}.{beside} {traffic}{starved}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"


def in_plain_words(field: str) -> str:
    return _WORDS.get(field) or field.removeprefix("metrics.").replace("recall.", "recall of ")


def has_repeated_rows(summary: Summary) -> bool:
    """A score from before each batch is learnt says little once the model has seen those rows before."""
    data = summary["config"]["data"]
    passes = [own["batches"] * data["batch_size"] / own["examples"] for own in summary["by_site"] if own["examples"]]
    return max(passes, default=0) > 1 and not data.get("augment") and data.get("drift", "none") == "none"


def results(summary: Summary) -> list[tuple[str, Any]]:
    """The fields that apply to this run and are not settings, with each metric as one."""
    fields = list(flatten({field: value for field, value in summary.items() if field not in _SHOWN_APART}))
    fields = [(field, value) for field, value in fields if value not in (None, []) and (value or field not in _IF_ANY)]
    fields = [(field, value) for field, value in fields if field != "metrics.training_loss"]
    if has_repeated_rows(summary):
        fields = [(field, value) for field, value in fields if "prequential" not in field]
    by_class = sorted((pair for pair in fields if pair[0].startswith("metrics.recall.")), key=lambda pair: pair[1] or 0)
    hidden = {field for field, _ in by_class[_MOST_CLASSES:]}
    return [(field, value) for field, value in fields if field not in hidden]


def differing_keys(summaries: Sequence[Summary]) -> list[dict[str, Any]]:
    """For each run, its value of just those settings that are not the same in all."""
    settings = [{"sites": summary["sites"], **dict(flatten(summary["config"]))} for summary in summaries]
    keys = [key for key in {k: None for s in settings for k in s} if len({repr(s.get(key)) for s in settings}) > 1]
    return [{key: setting.get(key) for key in keys} for setting in settings]


def print_summaries(summaries: Sequence[Summary], form: str | None) -> None:
    if form == "json":
        print(json.dumps(summaries, indent=2))
    elif form == "csv":
        by_site = [{str(site["site"]): site for site in summary["by_site"]} for summary in summaries]
        rows = [dict(flatten({**summary, "by_site": own})) for summary, own in zip(summaries, by_site, strict=True)]
        columns = list({key: None for row in rows for key in row})
        write_csv([columns, *(map(row.get, columns) for row in rows)], sys.stdout)
    else:
        console = Console(width=None if sys.stdout.isatty() else 1000)
        for part in _one(summaries[0]) if len(summaries) == 1 else [_many(summaries)]:
            console.print(part)


def _one(summary: Summary) -> Iterator[Text | Table]:
    yield _text(f"{headline(summary)}\n", style="bold")
    if any(site["loss"] is not None or site["epsilon"] for site in summary["by_site"]):
        heads, rows = table_of_sites(summary["by_site"])
        table = Table(*heads, box=None, pad_edge=False)
        for row in rows[:_MOST_SITES]:
            table.add_row(*map(_text, row))
        yield table
        yield _text("--json lists every site.\n" if len(rows) > _MOST_SITES else "")
    table = Table(box=None, show_header=False, pad_edge=False)
    for field, value in results(summary):
        table.add_row(_text(field), _text(shown(field, value), overflow="fold"))
    yield table


def _many(summaries: Sequence[Summary]) -> Table:
    fields = "path", "status", "protocol", "sites", *RESULTS
    table = Table(box=None, pad_edge=False)
    for position, field in enumerate(fields):
        table.add_column(field, justify="left" if position < 3 else "right", overflow="fold")
    for summary in summaries:
        table.add_row(*(_text(shown(field, summary[field])) for field in fields))
    return table


def _text(text: str, **style: Any) -> Text:
    return Text(printable(text), **style)


def results_of(scores: Site | None) -> dict[str, Any]:
    return {"accuracy": scores["accuracy"], "loss": scores["loss"], **scores["metrics"]} if scores else {}


def measure_of(sites: list[Site]) -> str | None:
    """The measure that most says how the sites did."""
    scores = (pair for site in sites for pair in results_of(site).items())
    return leading_measure({name: value for name, value in scores if value is not None})


def name_of(measure: str) -> str:
    return _NAMES.get(measure, measure)


def table_of_sites(sites: list[Site]) -> tuple[list[str], list[list[str]]]:
    """The heads and the rows. Columns that no site has are left out."""
    measure = measure_of(sites)
    rows = [_row_of_a_site(site, measure) for site in sites]
    heads = [head for head in rows[0] if any(row[head] for row in rows)] if rows else []
    return heads, [[row[head] or "-" for head in heads] for row in rows]


def _row_of_a_site(site: Site, measure: str | None) -> dict[str, str | None]:
    together, alone = results_of(site), results_of(site["alone"])
    row = {"site": site["name"]} | {name: _formatted(site[name], ",") for name in ("examples", "batches")}
    row["scored on"] = _formatted(together.get("rows"), ",.0f")
    for name in dict.fromkeys(filter(None, (measure, "accuracy", "loss" * (measure != "rmse")))):
        form = ".1%" if name == "accuracy" else ".3f" if name == "auc" else ".4g"
        row[name_of(name)] = _formatted(together.get(name), form)
        row[f"{name_of(name)} alone"] = _formatted(alone.get(name), form)
    both = together | {f"alone.{name}": value for name, value in alone.items()}
    gain = gain_of({name: value for name, value in both.items() if value is not None})
    row[f"verdict by {'RMSE' if measure == 'rmse' else 'loss'}"] = gain.verdict if gain else None
    return row | {"epsilon": _formatted(site["epsilon"], ".3g"), "bytes": site["bytes"] and decimal(site["bytes"])}


def _formatted(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)
