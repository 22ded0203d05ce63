"""Millions of ids that are whole numbers, in eight bytes each."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.reading.blocks import refuse
from keblm_ray.reading.records import Records
from keblm_ray.sources.damaged_ids import ADVICE

Numbers = NDArray[np.int64]


def numbers(records: Records, block: pa.Table, column: str) -> Numbers:
    cells = block[column]
    is_number = pc.and_(pc.ascii_is_decimal(cells), pc.less(pc.binary_length(cells), 19))
    problem = f"{column} is not a whole number. Has a spreadsheet rounded it? {ADVICE}"
    refuse(records, block, pc.invert(is_number), problem)
    return cells.cast(pa.int64()).to_numpy()


class IdSet:
    def __init__(self, parts: Iterable[Numbers]) -> None:
        self._ids = np.concatenate([[-1], *parts], dtype=np.int64)  # No id is below the first.
        self._ids.sort()

    def __len__(self) -> int:
        return len(self._ids) - 1

    def has(self, ids: Numbers) -> NDArray[np.bool_]:
        # In order, the searches share what the processor has cached.
        order, found = np.argsort(ids), np.empty(len(ids), bool)
        places = np.searchsorted(self._ids, ids[order], "right") - 1
        found[order] = self._ids[places] == ids[order]
        return found
