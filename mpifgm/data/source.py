"""One rank's part of the data: which rows are held out, and which of the rest it gets.

Sites summarise theirs, rank 0 agrees a schema, then each loads its rows.
"""

import pkgutil
from pathlib import Path

import numpy as np

from mpifgm.data import base, embedded
from mpifgm.data.base import Examples, Reader, Schema, Subset, Summary, key_of, labels_of
from mpifgm.data.config import EMBEDDED, SITE_MARK, DataConfig
from mpifgm.data.stream import Concepts, ShardStream, shuffled
from mpifgm.data.user import IterableStream, UserData
from mpifgm.errors import Refusal
from mpifgm.settings import call_function

_MOST_VALIDATED = 2_000  # A site validates on no more examples than this.
_FILE_READERS = {
    "table": "table.reader:Table",
    "images": "images:ImageFolder",
    "hdf5": "hdf5:Hdf5File",
    "text": "text.reader:Text",
}
_HOLDOUT_SEED = 0  # the same held-out rows for every seed, so that runs can be compared


Stream = ShardStream | IterableStream  # Its batch is None past the end, and the numbers that it is asked never fall.


def reader_class(config: DataConfig) -> type[Reader]:
    if config.name not in _FILE_READERS:
        return embedded.Embedded if config.name in EMBEDDED else UserData
    # It is imported on demand, so that a rank loads only the parser that it uses.
    return pkgutil.resolve_name(f"mpifgm.data.{_FILE_READERS[config.name]}")


class Source:
    """`rank` 0 gets the held-out rows, unless sites keep their own. The others get a shard."""

    def __init__(
        self, config: DataConfig, seed: int, rank: int, sites: int, validates: bool = False, is_guarded: bool = False
    ) -> None:
        self._is_guarded = is_guarded or config.is_at_the_sites
        self.config, self.seed, self.rank, self.sites, self._validates = config, seed, rank, sites, validates
        self._has_test_set = bool(config.test_path) or (config.name == "mnist" and config.holdout is None)
        self._reader = self._open(config.path, "train") if rank or not config.per_site else None
        self._rows = self._held_rows = self._validating = self._usable = np.arange(0)
        self._loaded: Examples | None = None
        self._rare_classes: list[str] = []
        self._named_classes: set[str] | None = None  # It is None if no class is kept back.
        self.rows_left_out = 0
        self.holdout, self._split_by = 0.0, config.split_by
        if self._reader and not self._has_test_set:
            self.holdout = self._reader.usual_holdout if config.holdout is None else config.holdout
        self._split()

    @property
    def digest(self) -> str | None:
        return self._reader.digest() if self._reader else None

    def remarks(self) -> list[str]:
        return self._reader.remarks() if self._reader else []

    def summary(self) -> Summary:
        """A guarded source names no class that fewer than `data.common` of its rows have."""
        assert self._reader
        summary = self._reader.summarize(self._rows)
        if isinstance(counts := summary.get("classes"), dict):
            base.check_spellings(counts)
            if self._is_guarded:
                where = summary.get("path", self.config.path)
                summary["classes"] = base.common_classes(counts, self.config.common, where)
                self._rare_classes = [name for name in counts if name not in summary["classes"]]
                self._named_classes = set(map(key_of, summary["classes"]))
        goes_by_lots = self.config.split_by == "content" and self._reader.lots() is not None
        return summary | ({"held_out_share": self.holdout} if goes_by_lots else {})

    def keep_private(self) -> None:
        """The schema is agreed without this site, and no row may decide how the others are read."""
        assert self._reader
        self._reader.is_private = True
        self.allow_unknown_classes()

    def allow_unknown_classes(self) -> None:
        assert self._reader
        self._rare_classes = list(self._reader.summarize(self._rows).get("classes") or ())

    def public_summary(self) -> Summary | None:
        """At rank 0, the summary of data that is no site's secret."""
        config = self.config
        if config.public_path or (config.test_path and not config.holds_out_at_the_sites):
            reader = self._open(config.public_path or config.test_path, "t10k")
            return reader.summarize(np.arange(len(reader.labels)))
        return self.summary() if config.name in EMBEDDED else None

    def stream(self, schema: Schema, member: int = 0, ranks: int = 1) -> Stream:
        """A site's batches, or those of one of its `ranks`. Rank 0 has batches of all the data, for the warm-up."""
        assert self._reader
        if isinstance(self._reader, UserData) and self._reader.iterable:
            return IterableStream(self._reader, member, ranks)
        self._follow(schema)
        share = self.config.shares(self.sites)[self.rank - 1] if self.rank else float("inf")
        self._loaded, usable = self._load(self._reader, self._rows, schema)
        self._validating = self._validating[usable[self._validating]]
        self._usable = np.flatnonzero(usable)
        usable[self._validating] = False
        examples = self._loaded if usable.all() else Subset(self._loaded, np.flatnonzero(usable))
        return ShardStream(Concepts(examples, self.config, schema, self.seed), self.rank, share, member, ranks)

    def validation(self, schema: Schema) -> Concepts | None:
        """The part of the site's shard that `stream`, which must come first, has left out."""
        if not (self._loaded and len(self._validating)):
            return None
        return Concepts(Subset(self._loaded, self._validating), self.config, schema, self.seed)

    def trained_or_validated(self, schema: Schema) -> Concepts:
        assert self._loaded
        return Concepts(Subset(self._loaded, self._usable), self.config, schema, self.seed)

    def held_out(self, schema: Schema) -> Concepts | None:
        """The held-out examples. They are the site's own, or else common to every rank that can read them."""
        self._follow(schema)
        reader, rows = self._reader, self._held_rows
        if self._has_test_set:
            reader = self._open(self.config.test_path, "t10k")
            if isinstance(reader, UserData):
                reader.materialize()
            rows = np.arange(len(reader.labels))
        if not reader or not len(rows):
            return None
        examples, usable = self._load(reader, rows, schema)
        if self._named_classes is not None and schema.classes:  # Scores by class would tell which others it has.
            named = [index for index, name in enumerate(schema.classes) if key_of(name) in self._named_classes]
            usable &= np.isin(labels_of(examples), named)
        examples = examples if usable.all() else Subset(examples, np.flatnonzero(usable))
        return Concepts(examples, self.config, schema, self.seed) if len(examples) else None

    def _follow(self, schema: Schema) -> None:
        """An earlier start, or the model in `model.init`, has trained on all but the rows that it held out."""
        has_new_lots = self._reader and self._reader.follow(schema)
        if has_new_lots or self.holdout > schema.unseen_share or self._split_by != schema.split_by:
            self.holdout, self._split_by = min(self.holdout, schema.unseen_share), schema.split_by
            self._split()

    def _split(self) -> None:
        if not (reader := self._reader):
            return
        lots = reader.lots() if self._split_by == "content" else None
        if lots is None:
            self._rows, self._held_rows = hold_out(len(reader.labels), self.holdout)
        else:
            self._rows, self._held_rows = np.flatnonzero(lots >= self.holdout), np.flatnonzero(lots < self.holdout)
        everyones = len(self._rows)
        if self.rank and not self.config.per_site:
            shards = partition(reader.labels[self._rows], self.sites, self.config, self.seed)
            self._rows = np.sort(self._rows[shards[self.rank - 1]])
        if self.rank and self._validates and everyones:
            share = reader.usual_validation if self.config.validation is None else self.config.validation
            share = min(share, _MOST_VALIDATED / max(1, len(self._rows)))
            if lots is None:
                self._validating = hold_out(len(self._rows), share)[1] if share else np.arange(0)
            else:  # These are the highest lots, so they too stay the same rows.
                self._validating = np.flatnonzero(lots[self._rows] >= 1 - share * (1 - self.holdout))

    def _load(self, reader: Reader, rows: np.ndarray, schema: Schema) -> tuple[Examples, np.ndarray]:
        """Also says which rows are usable. One is not if it is wild, or if no site has named its class."""
        known = set(map(key_of, schema.classes))
        unnamed = [name for name in self._rare_classes if key_of(name) not in known] if known else []
        examples = reader.load(rows, schema.model_copy(update={"classes": [*schema.classes, *unnamed]}))
        usable = getattr(examples, "usable", np.ones(len(examples), bool))
        if unnamed:
            usable &= (is_named := labels_of(examples) < len(schema.classes))
            self.rows_left_out += int((~is_named).sum())
        return examples, usable

    def _open(self, path: str | None, part: str) -> Reader:
        config = self.config
        if config.name == "mnist":
            return embedded.mnist(config, part)
        if config.name in EMBEDDED:
            return embedded.digits() if config.name == "digits" else embedded.breast_cancer()
        if ":" in config.name:
            place = {"site": self.rank, "sites": self.sites, "seed": self.seed}
            if part == "train":
                return UserData(call_function(config.name, "data.name", place, config.args), config, self.rank)
            return UserData(call_function(str(path), "data.test_path", place | config.args, {}), config, self.rank)
        file = Path(str(path).replace(SITE_MARK, str(self.rank)))
        if not file.exists():
            raise Refusal(f"{file} does not exist. Check data.{'path' if part == 'train' else 'test_path'}.")
        return reader_class(config)(file, config)  # type: ignore[call-arg]


def hold_out(count: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Training rows and held-out rows."""
    order = shuffled(count, np.random.default_rng(_HOLDOUT_SEED))
    held = min(round(count * share), max(0, count - 1))
    order[held:].sort()
    return order[held:], np.sort(order[:held])


def partition(labels: np.ndarray, sites: int, config: DataConfig, seed: int) -> list[np.ndarray]:
    """Positions in `labels` for each site. Every position goes to exactly one."""
    random = np.random.default_rng([seed, sites])
    order = shuffled(len(labels), random)
    if config.partition == "iid":
        return np.array_split(order, sites)
    order = order[np.argsort(labels[order], kind="stable")]
    if config.partition == "by-label":
        return np.array_split(order, sites)
    owners = np.empty(len(labels), np.int64)
    for rows in np.split(order, np.unique(labels[order], return_index=True)[1][1:]):
        owners[rows] = random.choice(sites, len(rows), p=random.dirichlet([config.alpha] * sites))
    first = random.permutation(len(labels))[:sites]
    owners[first] = np.arange(len(first))  # so that no draw leaves a site empty
    return [np.flatnonzero(owners == site) for site in range(sites)]
