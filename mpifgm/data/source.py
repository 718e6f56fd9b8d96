"""One rank's part of the data. Sites summarise theirs, rank 0 agrees a schema, then each loads its rows."""

import pkgutil
from pathlib import Path

import numpy as np

from mpifgm.data import embedded
from mpifgm.data.base import Examples, Part, Reader, Schema, Summary
from mpifgm.data.config import EMBEDDED, SITE_MARK, DataConfig
from mpifgm.data.partition import hold_out, partition
from mpifgm.data.stream import Concepts, ShardStream, Stream
from mpifgm.data.user import IterableStream, UserData
from mpifgm.errors import Refusal
from mpifgm.settings import call_function

_MOST_VALIDATED = 2_000  # examples at a site
_FILE_READERS = {
    "table": "table.reader:Table",
    "images": "images:ImageFolder",
    "hdf5": "hdf5:Hdf5File",
    "text": "text:Text",
}


def reader_class(config: DataConfig) -> type[Reader]:
    if config.name not in _FILE_READERS:
        return embedded.Embedded if config.name in EMBEDDED else UserData
    # Imported on demand, so that a rank loads only the parser that it uses.
    return pkgutil.resolve_name(f"mpifgm.data.{_FILE_READERS[config.name]}")


class Source:
    """`rank` 0 gets the held-out rows, unless sites keep their own; the others get a shard."""

    def __init__(self, config: DataConfig, seed: int, rank: int, sites: int, validates: bool = False) -> None:
        self.config, self.seed, self.rank, self.sites = config, seed, rank, sites
        self._has_test_set = bool(config.test_path) or (config.name == "mnist" and config.holdout is None)
        self._reader: Reader | None = None
        self._rows = self._held_rows = self._validating = np.arange(0)
        if rank or not config.per_site:
            self._reader = self._open(config.path, "train")
            share = self._reader.usual_holdout() if config.holdout is None else config.holdout
            self._rows, self._held_rows = hold_out(len(self._reader.labels), 0 if self._has_test_set else share)
            if rank and not config.per_site:
                shards = partition(self._reader.labels[self._rows], sites, config, seed)
                self._rows = np.sort(self._rows[shards[rank - 1]])
            if rank and validates:
                share = self._reader.usual_validation() if config.validation is None else config.validation
                self._validating = hold_out(len(self._rows), min(share, _MOST_VALIDATED / max(1, len(self._rows))))[1]
        self._loaded: Examples | None = None

    def remarks(self) -> list[str]:
        return self._reader.remarks() if self._reader else []

    def summary(self) -> Summary:
        assert self._reader
        return self._reader.summarize(self._rows)

    def stream(self, schema: Schema, member: int = 0, ranks: int = 1) -> Stream:
        """A site's batches, or those of one of its `ranks`; on rank 0, batches of all the data, for the warm-up."""
        assert self._reader
        if isinstance(self._reader, UserData) and self._reader.iterable:
            return IterableStream(self._reader, member, ranks)
        share = self.config.shares(self.sites)[self.rank - 1] if self.rank else float("inf")
        self._loaded = examples = self._reader.load(self._rows, schema)
        if len(self._validating):
            examples = Part(examples, np.delete(np.arange(len(examples)), self._validating))
        return ShardStream(Concepts(examples, self.config, schema, self.seed), self.rank, share, member, ranks)

    def validation(self, schema: Schema) -> Concepts | None:
        """The part of the site's shard that `stream`, which must come first, has left out."""
        if not (self._loaded and len(self._validating)):
            return None
        return Concepts(Part(self._loaded, self._validating), self.config, schema, self.seed)

    def held_out(self, schema: Schema) -> Concepts | None:
        """The held-out examples that this rank scores, if any."""
        test_path = self.config.test_path
        at_sites = SITE_MARK in test_path if test_path else self.config.per_site
        if at_sites != bool(self.rank):
            return None
        reader, rows = self._reader, self._held_rows
        if self._has_test_set:
            reader = self._open(test_path, "t10k")
            if isinstance(reader, UserData):
                reader.materialize()
            rows = np.arange(len(reader.labels))
        return self._concepts(reader, rows, schema) if reader and len(rows) else None

    def _concepts(self, reader: Reader, rows: np.ndarray, schema: Schema) -> Concepts:
        return Concepts(reader.load(rows, schema), self.config, schema, self.seed)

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
