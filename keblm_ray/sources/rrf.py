"""UMLS's Rich Release Format: fields that each end in a bar, with no header and no quoting."""

import codecs
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input
from keblm_ray.sources.files import MAX_LINE, open_plain

BLOCK = 4 << 20


def read_rrf(parts: Input, columns: Sequence[str], wanted: Sequence[str]) -> Iterator[pa.Table]:
    """The `wanted` columns, a block of rows at a time. No row becomes a Python object."""
    first_line = 1
    for block in _blocks(parts):
        lines = pc.split_pattern(pa.array([block]), "\n").values
        too_long = pc.utf8_length(lines).to_numpy() > MAX_LINE
        _refuse(parts, first_line, too_long, f"longer than {MAX_LINE:,} characters")
        is_blank = pc.equal(pc.ascii_trim(lines, " \t\r|"), "").to_numpy(zero_copy_only=False)
        fields = pc.split_pattern(lines, "|")
        is_whole = pc.list_value_length(fields).to_numpy() == len(columns) + 1
        problem = f"expected {len(columns)} fields, each ending in |"
        _refuse(parts, first_line, ~is_whole & ~is_blank, problem)

        fields = fields.filter(~is_blank)
        cells = (pc.list_element(fields, columns.index(column)) for column in wanted)
        yield pa.table(list(map(pc.utf8_trim_whitespace, cells)), list(wanted))
        first_line += len(lines)


def _blocks(parts: Input) -> Iterator[str]:
    """Whole lines. The parts are one stream, since a release is split by size, even mid-line."""
    decode, rest = codecs.getincrementaldecoder("utf-8-sig")().decode, ""
    for file in parts:
        done = 0
        try:
            with open_plain(file) as stream:
                while len(rest) <= MAX_LINE and (block := stream.read(BLOCK)):
                    lines, newline, rest = (rest + decode(block)).rpartition("\n")
                    done += len(block)
                    if newline:
                        yield lines
            decode(b"", final=file is parts[-1])
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            problem = f"{file} cannot be read past {done >> 20} MB of text: {error}"
            raise InputError(problem) from None
    yield rest


def _refuse(parts: Input, first_line: int, is_bad: np.ndarray, problem: str) -> None:
    if is_bad.any():
        where = f"{parts[0]} and its further parts" if len(parts) > 1 else parts[0]
        raise InputError(f"{where}, line {first_line + is_bad.argmax()}: {problem}.")
