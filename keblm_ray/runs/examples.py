"""Stores an objective's examples as shuffled Parquet, a held-out set, and lookups."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from keblm_ray.errors import DamageError
from keblm_ray.model.batch import Integers, offsets_of
from keblm_ray.sources.tables import Tables
from keblm_ray.store import Location, in_folder, thread_map
from keblm_ray.store.record import SizedRecord

log = logging.getLogger(__name__)

TRAIN, HELD_OUT, LOOKUP = "train-{:05}.parquet", "held_out.parquet", "{}.arrow"
ROW_GROUP = 4096
"""A Parquet row group has this many examples. It is the unit of reading and of reordering."""
MOST_FOOTERS = 2000
_footers: dict[object, pq.FileMetaData] = {}
"""A process keeps the footers that it has read, as one may be half as large as a row group."""


class ExampleCounts(SizedRecord):
    """Marks a finished set of examples."""

    files: list[int]
    """Each file has this many training examples."""
    held_out: int
    lookup: list[str]
    dropped: dict[str, int]
    suspicious: list[str] = Field([])
    """Sound sources, read with the right keys, would not give these reasons."""
    table_rows: dict[str, int] = Field({})
    """The held-out share was fitted to tables with this many rows."""

    @property
    def train(self) -> int:
        return sum(self.files)

    def names(self) -> list[str]:
        train = map(TRAIN.format, range(len(self.files)))
        return [*train, HELD_OUT, *map(LOOKUP.format, self.lookup)]


@dataclass(frozen=True)
class ExampleStore:
    """Reads the folder of one dataset's examples."""

    folder: Location
    counts_file = in_folder("counts.json")
    held_out_file = in_folder(HELD_OUT)

    @property
    def is_done(self) -> bool:
        return self.counts_file.exists()

    def train_file(self, index: int) -> Location:
        return self.folder / TRAIN.format(index)

    def lookup_file(self, name: str) -> Location:
        return self.folder / LOOKUP.format(name)

    def discard_if_damaged(self) -> bool:
        """Returns whether the examples were damaged, in which case it deletes them."""
        try:
            ExampleCounts.of_whole_folder(self.counts_file)
        except DamageError as error:
            log.warning(f"{error} Its examples are made again.")
            self.folder.delete()
            vars(self).pop("_counts", None)
            return True
        return False

    def counts(self) -> ExampleCounts:
        """Reads the record once. It then travels with this store to each task."""
        return self._counts

    @cached_property
    def _counts(self) -> ExampleCounts:
        return ExampleCounts.read(self.counts_file)

    def train(self, rows: Integers) -> pa.Table:
        """Returns the training examples at `rows`, in that order. Reads only their row groups."""
        starts = offsets_of(np.array(self.counts().files))
        file_of = np.searchsorted(starts, rows, "right") - 1

        def rows_in(index: int) -> pa.Table:
            offsets = rows[file_of == index] - starts[index]
            groups, place = np.unique(offsets // ROW_GROUP, return_inverse=True)
            table = self._row_groups(index, groups.tolist())
            return table.take(place * ROW_GROUP + offsets % ROW_GROUP)

        parts = thread_map(rows_in, np.unique(file_of).tolist(), threads=8)
        return pa.concat_tables(parts).take(np.argsort(np.argsort(file_of, kind="stable")))

    def _row_groups(self, index: int, groups: list[int]) -> pa.Table:
        file = self.train_file(index)
        size = self.counts().sizes.get(file.name)
        key = file.uri, size, self.counts().files[index]

        def read(opened: pq.ParquetFile) -> pa.Table:
            if size and len(_footers) < MOST_FOOTERS:
                _footers[key] = opened.metadata
            return opened.read_row_groups(groups, use_threads=False)

        return file.from_table(read, _footers.get(key))

    def held_out(self) -> pa.Table:
        return self.held_out_file.read_table()

    def lookup(self) -> Tables:
        return {name: self.lookup_file(name).map_table() for name in self.counts().lookup}

    def comparisons(self, other: "ExampleStore") -> list[Callable[[], bool]]:
        """Returns jobs that all give True if training could not tell the two stores apart."""
        if self.counts().train != other.counts().train:
            return [lambda: False]
        bounds = pairwise(offsets_of(np.array(self.counts().files)))
        jobs = [partial(self._has_same_rows, other, a, b) for a, b in bounds if a < b]
        return [partial(self._has_same_rest, other), *jobs]

    def _has_same_rows(self, other: "ExampleStore", start: int, stop: int) -> bool:
        rows = np.arange(start, stop)
        return self.train(rows).equals(other.train(rows))

    def _has_same_rest(self, other: "ExampleStore") -> bool:
        return self.held_out() == other.held_out() and self.lookup() == other.lookup()
