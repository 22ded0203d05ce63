"""An objective's examples as they are stored: shuffled Parquet, a held-out set, and lookups."""

import logging
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller

import numpy as np
import pyarrow as pa
from pydantic import Field

from keblm_ray.errors import DamageError
from keblm_ray.model.batch import Integers, offsets_of
from keblm_ray.sources.tables import Tables
from keblm_ray.store import Location, in_folder, in_threads
from keblm_ray.store.checksums import Sized

log = logging.getLogger(__name__)

TRAIN, HELD_OUT, LOOKUP = "train-{:05}.parquet", "held_out.parquet", "{}.arrow"
ROW_GROUP = 4096
"""Training examples in a Parquet row group, the unit in which they are read and reordered."""


class ExampleCounts(Sized):
    files: list[int]
    """The training examples in each file."""
    held_out: int
    lookup: list[str]
    dropped: dict[str, int]
    suspicious: list[str] = Field([])
    """The reasons that sound sources, read with the right keys, would not give."""

    @property
    def train(self) -> int:
        return sum(self.files)

    def names(self) -> list[str]:
        train = map(TRAIN.format, range(len(self.files)))
        return [*train, HELD_OUT, *map(LOOKUP.format, self.lookup)]


@dataclass(frozen=True)
class ExampleStore:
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
        try:
            ExampleCounts.of_whole_folder(self.counts_file)
        except DamageError as error:
            log.warning(f"{error} Its examples are made again.")
            self.folder.delete()
            vars(self).pop("_counts", None)
            return True
        return False

    def counts(self) -> ExampleCounts:
        """Read once, and then sent along to each task that is given this store."""
        return self._counts

    @cached_property
    def _counts(self) -> ExampleCounts:
        return ExampleCounts.read(self.counts_file)

    def train(self, rows: Integers) -> pa.Table:
        """The training examples at `rows`, in that order. Reads only their row groups."""
        starts = offsets_of(np.array(self.counts().files))
        file_of = np.searchsorted(starts, rows, "right") - 1

        def rows_in(index: int) -> pa.Table:
            own = rows[file_of == index] - starts[index]
            groups, place = np.unique(own // ROW_GROUP, return_inverse=True)
            read = methodcaller("read_row_groups", groups.tolist(), use_threads=False)
            table = self.train_file(index).from_table(read)
            return table.take(place * ROW_GROUP + own % ROW_GROUP)

        parts = in_threads(rows_in, np.unique(file_of).tolist(), threads=8)
        return pa.concat_tables(parts).take(np.argsort(np.argsort(file_of, kind="stable")))

    def held_out(self) -> pa.Table:
        return self.held_out_file.read_table()

    def lookup(self) -> Tables:
        return {name: self.lookup_file(name).map_table() for name in self.counts().lookup}
