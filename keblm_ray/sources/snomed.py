"""Reads SNOMED CT in Release Format 2: a release, or an edition together with its extensions.

The Snapshot files are read if there are any, and otherwise each component's latest row in the Full
files. Only active rows of active concepts count. A fully specified name loses its semantic tag,
which becomes the type. The inferred relationships give triples, worded from their attribute's
name. A retired concept that is replaced by an active one, or the same, is its alternative id.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.blocks import (
    Blocks,
    Integers,
    map_distinct,
    open_release_table,
    parse_integers,
    read_blocks,
    refuse_rows,
)
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import Records
from keblm_ray.sources.tables import ALTERNATIVE, RawRows, Tally
from keblm_ray.store import hashes

_FILES = (
    r"x?(sct2_(Concept|Description|TextDefinition|Relationship)_"
    r"|der2_cRefset_\w*(Language|Association))"
)
_ENDING = r".*\.(txt|tsv|csv)"
COLUMNS = {
    "concept": ("definitionStatusId",),
    "description": ("conceptId", "languageCode", "typeId", "term"),
    "relationship": ("sourceId", "destinationId", "typeId"),
    "language set's row": ("refsetId", "referencedComponentId", "acceptabilityId"),
    "association": ("refsetId", "referencedComponentId", "targetComponentId"),
}
"""With `id` and `active`, these tell a file's kind, even once it has been renamed."""

FULL_NAME, DEFINITION = "900000000000003001", "900000000000550004"
PREFERRED, US_ENGLISH, IS_A = "900000000000548007", "900000000000509007", "116680003"
REPLACED_BY, SAME_AS = "900000000000526001", "900000000000527005"
_TAGGED = r"^(?P<name>.*\S)\s+\((?P<tag>[^()]+)\)$"
"""A fully specified name ends in its tag, as in "Fever (finding)"."""
_VERBAL = re.compile(
    r"(has|is|using|plays|occurs|inheres|interprets|characterizes|precedes|towards)\b.*"
    r"|(.* )?(of|on|to|with|in|for|by|as|after|before|during)( \(.*\))?"
)
"""Such an attribute can stand between two concepts. Others need "has" in front."""


class SparseIds:
    """Holds a set of ids in eight bytes each, as suits SNOMED CT's ids of up to 18 digits."""

    def __init__(self, parts: Iterable[Integers]) -> None:
        self._ids = np.concatenate([[-1], *parts], dtype=np.int64)  # No id is below the first.
        self._ids.sort()

    def has(self, ids: Integers) -> NDArray[np.bool_]:
        return self._ids[np.searchsorted(self._ids, ids, "right") - 1] == ids


class Release:
    """Reads the files of a release, which say together what holds today."""

    def __init__(self, files: Sequence[InputFile]) -> None:
        self.tables: dict[str, list[Records]] = {kind: [] for kind in COLUMNS}
        layouts = {kind: ("id", "active", *columns) for kind, columns in COLUMNS.items()}
        for file in files:
            records = open_release_table(file, *layouts.values())
            kind = next(kind for kind, columns in layouts.items() if records.has(*columns))
            self.tables[kind].append(records)
        if all(file.is_named(".*Delta.*") for file in files):
            raise files[0].error("has only the changes since a release. Give the Snapshot folder")

    def active(self, kind: str, tally: Tally) -> Blocks:
        """Yields each component as it last stood, if it is active."""
        is_latest, done = self._latest(kind), 0
        for records, block in self._blocks(kind, ["id", "active", *COLUMNS[kind]]):
            tally.records += len(block)
            is_flag = pc.is_in(block["active"], pa.array(["0", "1"]))
            refuse_rows(records, block, pc.invert(is_flag), "active is neither 1 nor 0")
            if is_latest is not None:
                mask, done = is_latest[done : done + len(block)], done + len(block)
                block = tally.keep(block, mask, f"earlier state of a {kind}")
            yield records, tally.keep(block, pc.equal(block["active"], "1"), f"inactive {kind}")

    def _latest(self, kind: str) -> np.ndarray | None:
        """Marks each component's last row, where a Full file or an extension gives it several."""
        tables = self.tables[kind]
        is_snapshot = len(tables) == 1 and tables[0].file.is_named(".*Snapshot.*")
        if is_snapshot or not all(records.has("effectiveTime") for records in tables):
            return None
        ids, dates = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for records, block in self._blocks(kind, ["id", "effectiveTime"]):
            # A row that is not yet published has no date.
            dated = pc.if_else(pc.equal(block[1], ""), "99999999", block[1])
            block = block.set_column(1, "effectiveTime", dated)
            ids.append(hashes(block["id"]))
            dates.append(parse_integers(records, block, "effectiveTime").astype(np.int32))
        id, date = np.concatenate(ids), np.concatenate(dates)
        order, is_latest = np.lexsort((date, id)), np.ones(len(id), bool)
        id.sort()
        is_latest[order[:-1][id[:-1] == id[1:]]] = False
        return is_latest

    def _blocks(self, kind: str, columns: list[str]) -> Blocks:
        for records in self.tables[kind]:
            yield from read_blocks(records, columns)


class Snomed(Source):
    tables = ("concepts", "names", "descriptions", "triples", "xrefs")
    file_names = (rf"{_FILES}\w*Snapshot{_ENDING}", rf"{_FILES}\w*(Full|Delta){_ENDING}")
    terms = "The SNOMED CT Affiliate License, of SNOMED International."

    format: Literal["snomed"] = "snomed"
    namespace: Name = "snomed"
    language: str = "en"
    """The `languageCode` of its names and definitions."""
    language_set: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The id of the language reference set whose preferred terms come first, such as
    900000000000508004 for British English. By default it is US English's, and then any other's."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        has_triples = bool(Release(self.files()).tables["relationship"])
        return tuple(name for name in self.tables if has_triples or name != "triples")

    def inputs(self) -> list[Input]:
        """Returns one input, since each file says which rows of the next count."""
        return [tuple(self.files())]

    def parse(self, input: Input, rows: RawRows) -> None:
        release = Release(input)
        if not release.tables["description"]:
            raise input[0].error("comes without descriptions. Give the release's whole folder")
        concepts = None
        if release.tables["concept"]:
            blocks = release.active("concept", rows.tally)
            concepts = SparseIds(parse_integers(records, block, "id") for records, block in blocks)
        else:
            rows.tally.doubt("source without its file of concepts, so retired ones have names too")
        attributes = self._add_descriptions(release, concepts, rows)
        _add_retired_ids(release, concepts, rows)
        if not rows.names_only:
            _add_relationships(release, concepts, attributes, rows)

    def _add_descriptions(
        self, release: Release, concepts: SparseIds | None, rows: RawRows
    ) -> dict[str, str]:
        """Adds names and definitions, and returns the English name of each attribute by its id."""
        (first, others), attributes = self._preferred(release), dict[str, str]()
        languages, tally = set[str](), rows.tally
        for records, block in release.active("description", tally):
            is_active = _are_active(concepts, records, block, "conceptId")
            block = tally.keep(block, is_active, "description of an inactive concept")
            block = _with_tags(block, rows)
            is_attribute = pc.and_(_in_language(block, "en"), pc.equal(block["tag"], "attribute"))
            found = block.select(["conceptId", "name"]).filter(is_attribute).to_pydict()
            attributes.update(zip(found["conceptId"], found["name"], strict=True))
            languages.update(pc.ascii_lower(block["languageCode"].unique()).to_pylist())
            is_wanted = _in_language(block, self.language)
            block = tally.keep(block, is_wanted, "description in another language")
            is_filled = pc.not_equal(block["name"], "")
            block = tally.keep(block, is_filled, "empty description", suspicious=True)

            is_definition = pc.equal(block["typeId"], DEFINITION)
            definitions, names = block.filter(is_definition), block.filter(pc.invert(is_definition))
            rows.add_columns("descriptions", definitions["conceptId"], definitions["name"])
            ids = parse_integers(records, names, "id")
            is_full = pc.equal(names["typeId"], FULL_NAME)
            rank = np.select([is_full.to_numpy(), first.has(ids), others.has(ids)], [2, 0, 1], 3)
            rows.add_columns("names", names["conceptId"], names["name"], rank)
        if languages and self.language.lower() not in languages:
            raise InputError(f"language: the release has only {', '.join(sorted(languages))}.")
        return attributes

    def _preferred(self, release: Release) -> tuple[SparseIds, SparseIds]:
        """Returns the descriptions that the chosen language set prefers, and that others do."""
        by_set = defaultdict[str, list[Integers]](list)
        for records, block in release.active("language set's row", Tally()):
            block = block.filter(pc.equal(block["acceptabilityId"], PREFERRED))
            for id in block["refsetId"].unique().to_pylist():
                members = block.filter(pc.equal(block["refsetId"], id))
                by_set[id].append(parse_integers(records, members, "referencedComponentId").copy())
        if self.language_set and self.language_set not in by_set:
            raise InputError(f"language_set: the release has {', '.join(by_set) or 'none'}.")
        chosen = SparseIds(by_set.pop(self.language_set or US_ENGLISH, []))
        others = (ids[~chosen.has(ids)] for ids in chain(*by_set.values()))
        return chosen, SparseIds(others)


def _with_tags(block: pa.Table, rows: RawRows) -> pa.Table:
    """Adds each term as a `name`. A fully specified one loses its `tag`, which becomes a type."""
    full = pc.if_else(pc.equal(block["typeId"], FULL_NAME), block["term"], None)
    name, tag = pc.extract_regex(full, _TAGGED).flatten()
    block = block.append_column("name", pc.coalesce(name, block["term"])).append_column("tag", tag)
    typed = block.filter(pc.and_(_in_language(block, "en"), tag.is_valid()))
    rows.add_columns("types", typed["conceptId"], typed["tag"])
    return block


def _add_retired_ids(release: Release, concepts: SparseIds | None, rows: RawRows) -> None:
    for records, block in release.active("association", Tally()):
        block = block.filter(pc.is_in(block["refsetId"], pa.array([REPLACED_BY, SAME_AS])))
        block = block.filter(_are_active(concepts, records, block, "targetComponentId"))
        old, new = block["referencedComponentId"], block["targetComponentId"]
        rows.add_columns("xrefs", new, ALTERNATIVE, old)


def _add_relationships(
    release: Release, concepts: SparseIds | None, attributes: dict[str, str], rows: RawRows
) -> None:
    words = {id: _in_words(name) for id, name in attributes.items()} | {IS_A: "is a"}
    for records, block in release.active("relationship", rows.tally):
        head = _are_active(concepts, records, block, "sourceId")
        tail = _are_active(concepts, records, block, "destinationId")
        block = rows.tally.keep(block, head & tail, "relationship of an inactive concept")
        block = block.append_column("words", map_distinct(block["typeId"], words.get))
        reason = "relationship whose type has no name in these files"
        block = rows.tally.keep(block, block["words"].is_valid(), reason, suspicious=True)
        rows.add_columns("triples", block["sourceId"], block["words"], block["destinationId"])


def _in_words(attribute: str) -> str:
    name = attribute[0].lower() + attribute[1:]
    return name if _VERBAL.fullmatch(name) else f"has {name}"


def _in_language(block: pa.Table, language: str) -> pa.ChunkedArray:
    return pc.equal(pc.ascii_lower(block["languageCode"]), language.lower())


def _are_active(
    concepts: SparseIds | None, records: Records, block: pa.Table, column: str
) -> np.ndarray:
    ids = parse_integers(records, block, column)
    return np.ones(len(ids), bool) if concepts is None else concepts.has(ids)
