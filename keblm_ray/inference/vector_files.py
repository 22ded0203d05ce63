"""Writes the vectors of `keblm embed` to one file, as `.npy` or as Parquet."""

import json
from collections.abc import Iterable
from itertools import compress, count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keblm_ray.errors import StageError
from keblm_ray.inference.batch_inference import TRUNCATED, Predictor
from keblm_ray.inference.text_files import OUR_OUTPUT, CheckedRows
from keblm_ray.inference.texts import Row, in_batches
from keblm_ray.store import Location

_POSITION = {"file": pa.string(), "line": pa.int64(), "id": pa.string()}


def write_parquet(predictor: Predictor, rows: Iterable[Row], width: int, out: Location) -> None:
    columns = {"text": pa.string(), "vector": pa.list_(pa.float32(), width)}
    schema = pa.schema(columns | _POSITION | {TRUNCATED: pa.bool_()}, OUR_OUTPUT)
    with out.writing() as stream, pq.ParquetWriter(stream, schema, use_dictionary=False) as writer:
        for batch in in_batches(rows, size=Row.size):
            table = {name: [getattr(row, name) for row in batch] for name in _POSITION}
            table["text"] = [row.texts[0] for row in batch]
            answers = predictor.columns([row.texts for row in batch])
            writer.write_table(pa.table(table | answers, schema=schema))


def write_npy(
    predictor: Predictor, rows: CheckedRows, width: int, out: Location
) -> Location | None:
    """Returns the file that describes the array's rows, if any has an id, a file or a cut."""
    cut, written, are_named = set[int](), 0, False
    described = out.parent / f"{out.name.rpartition('.')[0]}.rows.jsonl"
    with out.writing() as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows.count, width)}
        np.lib.format.write_array_header_1_0(stream, header)
        for batch in in_batches(rows, size=Row.size):
            vectors, is_cut = predictor.run([row.texts[0] for row in batch])
            stream.write(vectors.astype("<f4").tobytes())
            cut.update(compress(count(written), is_cut))
            are_named = are_named or any(row.id or row.file for row in batch)
            written += len(batch)
        if written != rows.count:
            raise StageError("The file changed while it was being read.")
        stream.flush()  # A full disk then fails before either file is replaced.
        if not (cut or are_named):
            described.delete()  # It would describe an earlier array.
            return None
        with described.writing() as lines:
            for place, row in enumerate(rows):
                fields = {"row": place, **predictor.job.position(row), TRUNCATED: place in cut}
                lines.write(f"{json.dumps(fields)}\n".encode())
    return described
