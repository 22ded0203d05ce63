"""SNOMED CT's Release Format 2: which files to read, and which of their rows hold today."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.reading.blocks import blocks_of, open_release_table, refuse
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.records import Records
from keblm_ray.sources.numeric_ids import numbers
from keblm_ray.sources.tally import Tally
from keblm_ray.store import hashes

_FILES = (
    r"x?(sct2_(Concept|Description|TextDefinition|Relationship)_"
    r"|der2_cRefset_\w*(Language|Association))"
)
FILE_NAMES = tuple(rf"{_FILES}\w*{type}.*\.(txt|tsv|csv)" for type in ("Snapshot", "(Full|Delta)"))
COLUMNS = {
    "concept": ("definitionStatusId",),
    "description": ("conceptId", "languageCode", "typeId", "term"),
    "relationship": ("sourceId", "destinationId", "typeId"),
    "language set's row": ("refsetId", "referencedComponentId", "acceptabilityId"),
    "association": ("refsetId", "referencedComponentId", "targetComponentId"),
}
"""Beside `id` and `active`. They tell a file's kind, even once it has been renamed."""

Blocks = Iterator[tuple[Records, pa.Table]]


class Release:
    def __init__(self, files: Sequence[InputFile]) -> None:
        self._tables: dict[str, list[Records]] = {kind: [] for kind in COLUMNS}
        layouts = {kind: ("id", "active", *own) for kind, own in COLUMNS.items()}
        for file in files:
            records = open_release_table(file, *layouts.values())
            kind = next(kind for kind, columns in layouts.items() if records.has(*columns))
            self._tables[kind].append(records)
        if all(_is(file, "Delta") for file in files):
            raise files[0].error("has only the changes since a release. Give the Snapshot folder")

    def has(self, kind: str) -> bool:
        return bool(self._tables[kind])

    def active(self, kind: str, tally: Tally) -> Blocks:
        """Each component as it last stood, if it is active."""
        is_latest, done = self._latest(kind), 0
        for records, block in self._blocks(kind, ["id", "active", *COLUMNS[kind]]):
            tally.records += len(block)
            is_flag = pc.is_in(block["active"], pa.array(["0", "1"]))
            refuse(records, block, pc.invert(is_flag), "active is neither 1 nor 0")
            if is_latest is not None:
                own, done = is_latest[done : done + len(block)], done + len(block)
                block = tally.keep(block, own, f"earlier state of a {kind}")
            yield records, tally.keep(block, pc.equal(block["active"], "1"), f"inactive {kind}")

    def _latest(self, kind: str) -> np.ndarray | None:
        """For each row. A Full file has every state, and an extension may restate a component."""
        tables = self._tables[kind]
        is_snapshot = len(tables) == 1 and _is(tables[0].file, "Snapshot")
        if is_snapshot or not all(each.has("effectiveTime") for each in tables):
            return None
        ids, dates = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for records, block in self._blocks(kind, ["id", "effectiveTime"]):
            # A row that is not yet published has no date.
            dated = pc.if_else(pc.equal(block[1], ""), "99999999", block[1])
            block = block.set_column(1, "effectiveTime", dated)
            ids.append(hashes(block["id"]))
            dates.append(numbers(records, block, "effectiveTime").astype(np.int32))
        id, date = np.concatenate(ids), np.concatenate(dates)
        order, is_latest = np.lexsort((date, id)), np.ones(len(id), bool)
        id.sort()
        is_latest[order[:-1][id[:-1] == id[1:]]] = False
        return is_latest

    def _blocks(self, kind: str, columns: list[str]) -> Blocks:
        for records in self._tables[kind]:
            for block in blocks_of(records, columns):
                yield records, block


def _is(file: InputFile, release_type: str) -> bool:
    return bool(re.search(release_type, file.name, re.IGNORECASE))
