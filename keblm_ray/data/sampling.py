"""Plans tables of a small sample of a large source, which take seconds to build."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from keblm_ray.data.prepared_source import PlannedInput, PreparedSource
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Source
from keblm_ray.sources.pieces import Notes, Piece, PiecewiseSource
from keblm_ray.sources.tables import RawRows, Sink, Tally
from keblm_ray.store import Location, thread_map

FEWEST_INPUTS = 4
"""UMLS has this many, each of another kind."""
BYTES_OF_AN_INPUT = 8 << 20
"""A sample has about so many bytes of rows from each input, or from each table of a release."""


class _Enough(Exception):
    """The sample has all the rows that it takes from one piece."""


@dataclass(frozen=True)
class SampledInput(PlannedInput):
    """Gives only the first rows of its files."""

    def phases(self, source: Source) -> list[list[Piece]]:
        return []

    def parse(
        self, source: Source, sink: Sink, piece: Callable[[RawRows], None] | None = None
    ) -> Tally:
        room = math.inf

        def limited(name: str, table: pa.Table) -> None:
            nonlocal room
            if room <= 0:
                raise _Enough
            room -= table.nbytes
            sink(name, table)

        def first_rows(rows: RawRows) -> None:
            nonlocal room
            notes, is_cut = Notes(), False
            for piece in self._pieces(source):
                room = BYTES_OF_AN_INPUT
                # A later piece may miss something, such as a vocabulary, only because of a cut.
                with suppress(_Enough, *[InputError] * is_cut):
                    piece(rows, notes)
                is_cut |= room <= 0
            room = math.inf

        return super().parse(source, limited, first_rows)

    def _pieces(self, source: Source) -> list[Piece]:
        if isinstance(source, PiecewiseSource):
            return list(chain(*source.pieces(self.files, math.inf)))
        return [lambda rows, _: source.parse(self.files, rows)]


def stored_bytes(tables: PreparedSource) -> int:
    return sum(thread_map(lambda file: file.stored_size(), tables.files))


def sampled(tables: PreparedSource, size: int, scratch: Location) -> PreparedSource:
    """Takes a few inputs from all over a source of `size` bytes, or more if they are small."""
    total = len(tables.inputs)
    count = min(total, max(FEWEST_INPUTS, math.ceil(total * 2 * BYTES_OF_AN_INPUT / size)))
    chosen = (tables.inputs[(2 * index + 1) * total // (2 * count)] for index in range(count))
    inputs: list[PlannedInput] = [
        SampledInput(input.files, input.signatures, scratch / "parsed" / input.folder.name)
        for input in chosen
    ]
    return PreparedSource(tables.source, inputs, scratch / f"tables/sample-{tables.folder.name}")
