"""Millions of ids that are whole numbers."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.reading.blocks import refuse
from keblm_ray.reading.records import Records
from keblm_ray.sources.damaged_ids import ADVICE

Numbers = NDArray[np.int64]


def numbers(records: Records, block: pa.Table, column: str, limit: int = 10**18) -> Numbers:
    cells = block[column]
    is_number = pc.and_(pc.ascii_is_decimal(cells), pc.less(pc.binary_length(cells), 19))
    problem = f"{column} is not a whole number. If a spreadsheet has rounded it: {ADVICE.lower()}"
    refuse(records, block, pc.invert(is_number), problem)
    values = cells.cast(pa.int64())
    refuse(records, block, pc.greater_equal(values, limit), f"{column} is not below {limit:,}")
    return values.to_numpy()


class SparseIds:
    """Eight bytes for each, as suits SNOMED CT's ids of up to 18 digits."""

    def __init__(self, parts: Iterable[Numbers]) -> None:
        self._ids = np.concatenate([[-1], *parts], dtype=np.int64)  # No id is below the first.
        self._ids.sort()

    def has(self, ids: Numbers) -> NDArray[np.bool_]:
        return self._ids[np.searchsorted(self._ids, ids, "right") - 1] == ids


class DenseIds:
    """A bit for each 32-bit number. OMOP's lie close together, so few of its pages are ever used.

    A search among ten million sorted ids would wait for memory at most of its steps.
    """

    LIMIT = 2**32

    def __init__(self, parts: Iterable[Numbers]) -> None:
        self._bits = np.zeros(self.LIMIT // 8, np.uint8)
        for ids in parts:
            np.bitwise_or.at(self._bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))

    def has(self, ids: Numbers) -> NDArray[np.bool_]:
        return (self._bits[ids >> 3] >> (ids & 7) & 1).astype(bool)
