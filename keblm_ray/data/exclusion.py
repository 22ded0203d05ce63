"""Keeping the names that a task holds out away from pretraining."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.linking.mentions import plain
from keblm_ray.sources.tally import Tally
from keblm_ray.store import Record

ID_COLUMNS = ("concept_id", "head_id", "tail_id")


class ExcludedNames(Record):
    names: list[str]


def is_among(names: pa.ChunkedArray, texts: Collection[str]) -> NDArray[np.bool_]:
    """Whether each is one of `texts`, whatever its case and punctuation."""
    blocks = (names.slice(start, 65_536) for start in range(0, len(names), 65_536))
    found = (plain(name) in texts for block in blocks for name in block.to_pylist())
    return np.fromiter(found, bool, len(names))


def without(rows: pa.Table, texts: Collection[str], concepts: pa.Array, tally: Tally) -> pa.Table:
    """`concepts` have one of the `texts` as their preferred name, and so lose all their rows."""
    for column in (column for column in ID_COLUMNS if column in rows.column_names):
        is_kept = pc.invert(pc.is_in(rows[column], concepts))
        rows = tally.keep(rows, is_kept, "a task holds out its concept's preferred name")
    if "name" in rows.column_names:
        rows = tally.keep(rows, ~is_among(rows["name"], texts), "a task holds this name out")
    return rows
