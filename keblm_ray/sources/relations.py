"""Relations in words. A code such as `BFO:0000050` or `116680003` would teach a model nothing."""

import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

WITHOUT_WORDS = "relation that is only a code, whose words the key relations can give"
_CODE = re.compile(r"(?:\S*[:/#])?(?:[A-Za-z]{0,3}\d+|[A-Za-z]+_\d{3,})")


def is_code(relation: str) -> bool:
    return bool(_CODE.fullmatch(relation))


def replaced(cells: pa.ChunkedArray, by: Callable[[str], str | None]) -> pa.ChunkedArray:
    """For a column with few distinct values."""
    known = cells.unique()
    return pa.array(map(by, known.to_pylist()), pa.string()).take(pc.index_in(cells, known))
