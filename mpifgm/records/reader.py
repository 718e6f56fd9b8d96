"""A run's logs as pandas tables. Works on live and killed runs, and needs neither MPI nor torch."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from mpifgm.compression.segments import ddp_bytes
from mpifgm.errors import Refusal
from mpifgm.records import live
from mpifgm.records.files import BYTE_COLUMNS, TABLES, TIME_EVENTS, TRAINING_LOSS, about, find_logs, last_row, open_log

_LARGEST_EXPONENT = 700
_AT_RANK_0 = ("progress", "events", "evaluations", "by_site")


class Run:
    """One run's folder. Rank 0's log alone gives the summary."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._logs = find_logs(self.path)
        if 0 not in self._logs:
            raise Refusal(
                f"{self.path} has no rank-0.h5, so it is not a run, or one that has yet to begin training. Name the "
                "--out folder of one."
            )
        self._attempt = max(self._logs[0])
        self._abouts = {}
        for attempt, log in self._logs[0].items():
            with open_log(log) as file:
                self._abouts[attempt] = about(file)
        self.config: dict[str, Any] = self._abouts[self._attempt]["config"]
        self.sites: int = self._abouts[self._attempt]["sites"]
        self._leaders: list[int] = self._abouts[self._attempt].get("speakers") or []
        self._served = self._abouts[self._attempt].get("served", False)
        if self._served:
            self.sites = max([self.sites, *self.table("events")["site"]])

    def rank_of(self, site: int) -> int:
        """The rank that speaks for a site; both count from 1."""
        return self._leaders[site - 1] if self._leaders else site

    def about(self, rank: int = 0) -> dict[str, Any]:
        """The rank's host, device, threads and library versions."""
        with open_log(self._logs[rank][max(self._logs[rank])]) as file:
            return about(file)

    def table(self, name: str, rank: int | None = None, most: int | None = None) -> pd.DataFrame:
        """A table of every rank whose log is here, or of one; subsampled to about `most` rows a rank if given.

        Rows that a resumed run trained again appear once. `messages` keeps every attempt's, as all were sent.
        """
        if name not in TABLES:
            raise Refusal(f"A log has no table {name!r}. Choose from {', '.join(TABLES)}.")
        ranks = [rank] if rank is not None else [0] if name in _AT_RANK_0 else sorted(self._logs)
        if name == "metrics" and rank is None:  # rank 0 has only a sample of the sites' rows
            ranks = ranks[1:]
        parts = [(rank, attempt, rows) for rank in ranks for attempt, rows in self._read(name, rank, most)]
        frame = pd.DataFrame(np.concatenate([np.empty(0, TABLES[name]), *(rows for *_, rows in parts)]))
        for position, column in enumerate(("rank", "attempt")):
            values = np.array([part[position] for part in parts], np.int64)
            frame.insert(position, column, np.repeat(values, [len(rows) for *_, rows in parts]))
        for column in TABLES[name].names or ():
            if TABLES[name][column].kind == "S":
                frame[column] = [value.decode(errors="replace") for value in frame[column]]
        if name == "progress":
            frame["bytes_total"] = frame[list(BYTE_COLUMNS)].sum(axis=1)
        return frame

    def summary(self) -> dict[str, Any]:
        with open_log(self._logs[0][self._attempt]) as file:
            outcome = last_row(file, "outcome")  # first: once it is there, the other rows are final
            progress, evaluation = last_row(file, "progress"), last_row(file, "evaluations")
            events = file["events"][0 if self.config.get("fault_tolerance") else -1 :]
        lost, sites = set(events["site"][events["kind"] == b"lost"].tolist()), self.sites
        if self._served:
            last = self.table("events").query("kind in ('joined', 'lost')").groupby("site")["kind"].last()
            lost, sites = set(last.index[last == "lost"].tolist()), len(last)
        waiting = events["value"][events["kind"] == b"waiting"].tolist()
        byte_counts = {column: progress.get(column, 0) for column in BYTE_COLUMNS}
        by_site = self._by_site()
        losses = [site[TRAINING_LOSS] for site in by_site if site[TRAINING_LOSS] is not None]
        summary = {
            "path": str(self.path),
            "status": outcome.get("status", "incomplete"),
            "stop_reason": outcome.get("reason"),
            "lost_sites": sorted(lost),
            "protocol": self.config["protocol"]["name"],
            "sites": sites,
            "parameters": self._abouts[self._attempt]["parameters"],
            **{name: progress.get(name, 0) for name in ("batches", "rounds", "subrounds", "rebalances")},
            **byte_counts,
            "bytes_total": sum(byte_counts.values()),
            "accuracy": evaluation.get("accuracy"),
            "loss": evaluation.get("loss"),
            TRAINING_LOSS: float(np.mean(losses)) if losses else None,
            "metrics": self._metrics(evaluation),
            **{name: progress.get(name) for name in ("prequential_accuracy", "shared_prequential_accuracy")},
            **{name: progress.get(name, 0.0) for name in ("seconds", "train_seconds")},
            "time": self._time(progress),
            "waiting_share": waiting[-1] if waiting else None,
            "sync": self._sync(progress.get("batches", 0), sum(byte_counts.values()), sites),
            "by_site": by_site,
            "warnings": live.read_warnings(self.path),
            "config": self.config,
        }
        return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in summary.items()}

    def time_by_site(self) -> pd.DataFrame:
        """The seconds that each site spent computing, exchanging and idle, in a finished run's last start."""
        events = self.table("events")
        rows = events[events["kind"].isin(TIME_EVENTS) & (events["attempt"] == self._attempt)]
        return rows.pivot_table("value", "site", "kind", "last").reindex(columns=list(TIME_EVENTS))

    def _time(self, progress: dict[str, Any]) -> dict[str, float | None]:
        """The estimates have this run's start-up and batches. DDP's gradients go round a ring, at 16 bits."""
        time = {"seconds": progress.get("seconds", 0.0), "one_site_seconds": None, "ddp_seconds": None}
        spent, events = self.time_by_site(), self.table("events")
        if spent.empty or "seen_from" in (about := self._abouts[self._attempt]):
            return time
        start_up = time["seconds"] - progress["train_seconds"]
        computing = spent["computing"] / spent.sum(axis=1).max() * progress["train_seconds"]  # over all starts
        time["one_site_seconds"] = start_up + float(computing.sum())
        for link in events.loc[events["kind"] == "link", "value"].tolist()[-1:]:
            on_a_link = ddp_bytes(about["trained_parameters"], len(spent), progress["batches"]) / len(spent)
            time["ddp_seconds"] = start_up + float(computing.max()) + 8 * on_a_link / link
        return time

    def _sync(self, batches: int, size: int, sites: int) -> dict[str, Any]:
        about, events = self._abouts[self._attempt], self.table("events")
        sync = about.get("sync", {})
        # Whichever limit held for the most batches is named.
        limits = events[events["kind"].str.startswith("by ")] if len(events) else events
        held_for = pd.Series(np.diff(limits["batches"], append=batches), limits["kind"]).groupby(level=0).sum()
        fixed = "setting" if self.config.get("sync", {}).get("budget") is None else "budget"
        of_ddp = ddp_bytes(about.get("trained_parameters", about["parameters"]), max(1, sites), batches)
        is_free = sync.get("round_length") and fixed == "setting"
        return {
            "codec": sync.get("codec", "dense"),
            "saving": of_ddp / size if of_ddp and size else None,
            "limited_by": str(held_for.idxmax()).removeprefix("by ") if len(limits) else "need" if is_free else fixed,
            "starved": [kind for kind in events["kind"] if kind in ("starved", "fed")][-1:] == ["starved"],
        }

    def _by_site(self) -> list[dict[str, Any]]:
        about = self._abouts[self._attempt]
        rows, sizes = self.table("by_site", 0), self.table("messages", 0).groupby("peer")["bytes"].sum()
        classes, found = json.loads(about.get("schema", "{}")).get("classes", ()), []
        for site, own in rows.drop_duplicates(["site", "name"], keep="last").groupby("site"):
            values = {name: v for name, v in zip(own["name"], own["value"], strict=True) if math.isfinite(v)}
            counts = {name: int(values.pop(name)) if name in values else None for name in ("examples", "batches")}
            alone = {name[6:]: values.pop(name) for name in list(values) if name.startswith("alone.")}
            number = int(cast(int, site))
            row = {"site": number, "name": about.get("names", {}).get(str(number), f"site {number}"), **counts}
            row["bytes"] = int(sizes.get(number, 0))
            row |= {name: values.pop(name, None) for name in ("epsilon", TRAINING_LOSS)}
            found.append(row | _scores(values, classes) | {"alone": _scores(alone, classes) if alone else None})
        return found

    def _metrics(self, evaluation: dict[str, Any]) -> dict[str, Any]:
        predicts_tokens = self.config["data"]["name"] == "text" and not self.config["model"].get("loss")
        loss = evaluation.get("loss", math.nan)
        metrics = {"perplexity": math.exp(loss)} if predicts_tokens and loss < _LARGEST_EXPONENT else {}
        latest = self.table("metrics", 0).drop_duplicates(["name", "site"], keep="last")
        for name, rows in latest.groupby("name", sort=False):
            metrics[str(name)] = float(np.mean(rows["value"].to_numpy()))
        found: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        classes = json.loads(self._abouts[self._attempt].get("schema", "{}")).get("classes", ())
        return _with_class_names(found, classes)

    def _read(self, name: str, rank: int, most: int | None) -> list[tuple[int, np.ndarray]]:
        """Follows the chain of resumes back, taking from each attempt the rows that its checkpoint covers."""
        logs = self._logs.get(rank, {})
        chain: list[tuple[int, int | None]] = []
        attempt: int | None = self._attempt
        limit = None
        while attempt in self._abouts:
            assert attempt is not None
            chain.insert(0, (attempt, limit))
            continues = self._abouts[attempt].get("continues") or {}
            attempt, limit = continues.get("attempt"), continues.get("rows", {}).get(str(rank), {}).get(name)
        if name in ("messages", "outcome") or (rank and self._served):
            chain = [(attempt, None) for attempt in sorted(logs)]
        parts = []
        for attempt, limit in chain:
            if attempt in logs:
                with open_log(logs[attempt]) as file:
                    rows = file[name][:limit] if name in file else np.empty(0, TABLES[name])
                step = max(1, len(rows) * len(chain) // most) if most else 1
                parts.append((attempt, rows[(len(rows) - 1) % step :: step]))
        return parts


def _scores(values: dict[str, float], classes: Sequence[str]) -> dict[str, Any]:
    leading = {name: values.pop(name, None) for name in ("accuracy", "loss")}
    return leading | {"metrics": _with_class_names(values, classes)}


def _with_class_names(metrics: dict[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    recall = {name: metrics.pop(key) for i, name in enumerate(classes) if (key := f"recall.{i}") in metrics}
    return metrics | ({"recall": recall} if recall else {})


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """The runs in these folders. A sweep's folder stands for all of its runs."""
    runs = []
    for path in map(Path, paths):
        inside = [] if 0 in find_logs(path) else sorted({log.parent for log in path.glob("*/rank-0*.h5")})
        runs += [Run(folder) for folder in inside or [path]]
    return runs
