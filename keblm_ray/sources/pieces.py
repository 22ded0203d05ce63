"""Defines the formats whose one large input several tasks can parse side by side.

A release's rows depend on each other: a relation counts only if both of its concepts do. So its
pieces come in phases, and a piece leaves notes, such as the concepts' ids, for the later phases.
"""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.blocks import Integers
from keblm_ray.sources.tables import RawRows

NOTE_SCHEMA = pa.schema({"name": pa.string(), "content": pa.large_binary()})


class Note(NamedTuple):
    name: str
    content: bytes


@dataclass
class Notes:
    """Holds lists of ids or of JSON values by name, in the order of the pieces that noted them."""

    items: list[Note] = field(default_factory=list)

    def add_ids(self, name: str, ids: Integers) -> None:
        self.items.append(Note(name, ids.astype("<i8").tobytes()))

    def add_values(self, name: str, values: list[Any]) -> None:
        text = json.dumps(values, check_circular=False, separators=(",", ":"))
        self.items.append(Note(name, pa.compress(text.encode(), "zstd", asbytes=True)))

    def ids(self, name: str) -> list[Integers]:
        return [np.frombuffer(note.content, "<i8") for note in self.items if note.name == name]

    def values(self, name: str) -> Iterator[Any]:
        """Unpacks one list at a time, so that many values take little memory."""
        packed = (pa.py_buffer(note.content) for note in self.items if note.name == name)
        return chain.from_iterable(json.load(pa.input_stream(each, "zstd")) for each in packed)


Piece = Callable[[RawRows, Notes], None]
"""A piece adds its rows and notes. It reads only the notes of earlier phases."""


class PiecewiseSource(Source):
    """Gives the same rows whether one task parses an input, or each piece has a task."""

    @abstractmethod
    def pieces(self, input: Input, size: float) -> list[list[Piece]]:
        """Returns each phase's pieces, which read about `size` bytes, in their rows' order."""

    def parse(self, input: Input, rows: RawRows) -> None:
        notes = Notes()
        for piece in chain(*self.pieces(input, math.inf)):
            piece(rows, notes)
