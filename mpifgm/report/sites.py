"""The table of a run's sites, with each one's result beside its result alone."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from mpifgm.records.gains import gain_of, leading_measure

Site = Mapping[str, Any]
_NAMES = {"auc": "AUC", "rmse": "RMSE"}


def results_of(scores: Site | None) -> dict[str, Any]:
    return {"accuracy": scores["accuracy"], "loss": scores["loss"], **scores["metrics"]} if scores else {}


def measure_of(sites: list[Site]) -> str | None:
    """The measure that most says how the sites did."""
    return leading_measure(
        {name: value for site in sites for name, value in results_of(site).items() if value is not None}
    )


def name_of(measure: str) -> str:
    return _NAMES.get(measure, measure)


def table(sites: list[Site]) -> tuple[list[str], list[list[str]]]:
    """The heads and the rows. Columns that no site has are left out."""
    rows = [_row(site, measure_of(sites)) for site in sites]
    heads = [head for head in rows[0] if any(row[head] for row in rows)] if rows else []
    return heads, [[row[head] or "-" for head in heads] for row in rows]


def _row(site: Site, measure: str | None) -> dict[str, str | None]:
    together, alone = results_of(site), results_of(site["alone"])
    row = {"site": site["name"], "examples": _text(site["examples"], ","), "batches": _text(site["batches"], ",")}
    row["scored on"] = _text(together.get("rows"), ",.0f")
    for name in dict.fromkeys(filter(None, (measure, "accuracy", "loss" * (measure != "rmse")))):
        form = ".1%" if name == "accuracy" else ".3f" if name == "auc" else ".4g"
        row |= {name_of(name): _text(together.get(name), form), f"{name_of(name)} alone": _text(alone.get(name), form)}
    both = together | {f"alone.{name}": value for name, value in alone.items()}
    gain = gain_of({name: value for name, value in both.items() if value is not None})
    return row | {
        f"verdict by {'RMSE' if measure == 'rmse' else 'loss'}": gain.verdict if gain else None,
        "epsilon": _text(site["epsilon"], ".3g"),
        "bytes": site["bytes"] and decimal(site["bytes"]),
    }


def _text(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)
