"""Writing a file's vectors, a block at a time."""

from collections.abc import Callable, Iterable
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from keblm_ray.errors import InputError, StageError
from keblm_ray.store import Location

Blocks = Iterable[tuple[list[str], NDArray[np.float32]]]
"""Texts, with their vectors."""
Writer = Callable[[IO[bytes], Blocks, int, int], None]
"""Also takes the numbers of rows and columns."""


def writer_for(out: Location) -> Writer:
    suffix = out.name.rpartition(".")[2].lower()
    if not (writer := {"npy": _write_npy, "parquet": _write_parquet}.get(suffix)):
        raise InputError("--out: its name should end in .npy or .parquet.")
    return writer


def _write_npy(stream: IO[bytes], blocks: Blocks, rows: int, width: int) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(stream, header)
    for _, vectors in blocks:
        stream.write(vectors.astype("<f4").tobytes())
        rows -= len(vectors)
    if rows:
        raise StageError("The file changed while it was being read.")


def _write_parquet(stream: IO[bytes], blocks: Blocks, rows: int, width: int) -> None:
    schema = pa.schema([("text", pa.string()), ("vector", pa.list_(pa.float32(), width))])
    with pq.ParquetWriter(stream, schema, use_dictionary=False) as writer:
        for texts, vectors in blocks:
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
            writer.write_table(pa.table([texts, column], schema=schema))
