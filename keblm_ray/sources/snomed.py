"""Reads SNOMED CT in Release Format 2: a release, or an edition together with its extensions.

The Snapshot files are read if there are any, and otherwise each component's latest row in the Full
files. Only active rows of active concepts count. A fully specified name loses its semantic tag,
which becomes the type. The inferred relationships give triples, worded from their attribute's
name. A retired concept that is replaced by an active one, or the same, is its alternative id.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input
from keblm_ray.sources.pieces import Notes, Piece, PiecewiseSource
from keblm_ray.sources.reading.blocks import (
    Blocks,
    Integers,
    map_distinct,
    open_release_table,
    parse_integers,
    read_blocks,
    refuse_rows,
    table_cuts,
)
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import Records
from keblm_ray.sources.reading.slices import portions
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
_LAYOUTS = {kind: ("id", "active", *columns) for kind, columns in COLUMNS.items()}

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


class Components:
    """Reads the files of one kind, or a slice of them, which say together what holds today."""

    def __init__(self, kind: str, files: Sequence[InputFile]) -> None:
        self.kind, self.files = kind, files

    @classmethod
    def of_release(cls, files: Sequence[InputFile]) -> dict[str, "Components"]:
        """Sorts a release's files by their kind, which their columns tell."""
        by_kind = {kind: list[InputFile]() for kind in _LAYOUTS}
        for file in files:
            records = _open(file)
            by_kind[next(kind for kind in _LAYOUTS if records.has(*_LAYOUTS[kind]))].append(file)
        if all(file.is_named(".*Delta.*") for file in files):
            raise files[0].error("has only the changes since a release. Give the Snapshot folder")
        return {kind: cls(kind, found) for kind, found in by_kind.items()}

    def divided(self, size: float) -> list["Components"]:
        """Keeps the rows together where a later one may replace an earlier one."""
        if not self._is_snapshot:
            return [self] if self.files else []
        found = portions(self.files, size, lambda file: table_cuts(_open(file)))
        return [Components(self.kind, portion) for portion in found]

    def active(self, tally: Tally) -> Blocks:
        """Yields each component as it last stood, if it is active."""
        kind, is_latest, done = self.kind, self._latest(), 0
        for records, block in self._blocks(_LAYOUTS[kind]):
            tally.records += len(block)
            is_flag = pc.is_in(block["active"], pa.array(["0", "1"]))
            refuse_rows(records, block, pc.invert(is_flag), "active is neither 1 nor 0")
            if is_latest is not None:
                mask, done = is_latest[done : done + len(block)], done + len(block)
                block = tally.keep(block, mask, f"earlier state of a {kind}")
            yield records, tally.keep(block, pc.equal(block["active"], "1"), f"inactive {kind}")

    @property
    def _is_snapshot(self) -> bool:
        return len(self.files) == 1 and self.files[0].is_named(".*Snapshot.*")

    def _latest(self) -> np.ndarray | None:
        """Marks each component's last row, where a Full file or an extension gives it several."""
        if self._is_snapshot or not all(_open(file).has("effectiveTime") for file in self.files):
            return None
        ids, dates = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for records, block in self._blocks(["id", "effectiveTime"]):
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

    def _blocks(self, columns: Sequence[str]) -> Blocks:
        for file in self.files:
            yield from read_blocks(_open(file), columns)


class Snomed(PiecewiseSource):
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
        has_triples = bool(Components.of_release(self.files())["relationship"].files)
        return tuple(name for name in self.tables if has_triples or name != "triples")

    def inputs(self) -> list[Input]:
        """Returns one input, since each file says which rows of the next count."""
        return [tuple(self.files())]

    def pieces(self, input: Input, size: float) -> list[list[Piece]]:
        release = Components.of_release(input)
        if not release["description"].files:
            raise input[0].error("comes without descriptions. Give the release's whole folder")

        def each(kind: str, add: Callable[..., None]) -> list[Piece]:
            return [partial(add, part) for part in release[kind].divided(size)]

        concepts = each("concept", _note_concepts) or [_doubt_concepts]
        retired = each("association", _add_retired_ids)
        return [
            [*concepts, *each("language set's row", _note_preferred)],
            each("description", self._add_descriptions),
            [self._check_language, *retired, *each("relationship", _add_relationships)],
        ]

    def _add_descriptions(self, descriptions: Components, rows: RawRows, notes: Notes) -> None:
        """Adds names and definitions. It notes their languages, and attributes' English names."""
        (first, others), concepts, tally = self._preferred(notes), _concepts(notes), rows.tally
        for records, block in descriptions.active(tally):
            is_active = _are_active(concepts, records, block, "conceptId")
            block = tally.keep(block, is_active, "description of an inactive concept")
            block = _with_tags(block, rows)
            is_attribute = pc.and_(_in_language(block, "en"), pc.equal(block["tag"], "attribute"))
            attributes = block.select(["conceptId", "name"]).filter(is_attribute)
            notes.add_values("attributes", attributes.to_pylist())
            notes.add_values(
                "languages", pc.ascii_lower(block["languageCode"].unique()).to_pylist()
            )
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

    def _check_language(self, rows: RawRows, notes: Notes) -> None:
        languages = set(notes.values("languages"))
        if languages and self.language.lower() not in languages:
            raise InputError(f"language: the release has only {', '.join(sorted(languages))}.")

    def _preferred(self, notes: Notes) -> tuple[SparseIds, SparseIds]:
        """Returns the descriptions that the chosen language set prefers, and that others do."""
        by_set = {id: notes.ids(f"set {id}") for id in dict.fromkeys(notes.values("sets"))}
        if self.language_set and self.language_set not in by_set:
            raise InputError(f"language_set: the release has {', '.join(by_set) or 'none'}.")
        chosen = SparseIds(by_set.pop(self.language_set or US_ENGLISH, []))
        others = (ids[~chosen.has(ids)] for ids in chain(*by_set.values()))
        return chosen, SparseIds(others)


def _open(file: InputFile) -> Records:
    return open_release_table(file, *_LAYOUTS.values())


def _note_concepts(concepts: Components, rows: RawRows, notes: Notes) -> None:
    ids = [parse_integers(records, block, "id") for records, block in concepts.active(rows.tally)]
    notes.add_ids("concepts", np.concatenate([np.empty(0, np.int64), *ids]))


def _doubt_concepts(rows: RawRows, notes: Notes) -> None:
    rows.tally.doubt("source without its file of concepts, so retired ones have names too")


def _concepts(notes: Notes) -> SparseIds | None:
    """Returns the active concepts, or None if the release has no file of them."""
    parts = notes.ids("concepts")
    return SparseIds(parts) if parts else None


def _note_preferred(language_rows: Components, rows: RawRows, notes: Notes) -> None:
    for records, block in language_rows.active(Tally()):
        block = block.filter(pc.equal(block["acceptabilityId"], PREFERRED))
        notes.add_values("sets", sets := block["refsetId"].unique().to_pylist())
        for id in sets:
            members = block.filter(pc.equal(block["refsetId"], id))
            notes.add_ids(f"set {id}", parse_integers(records, members, "referencedComponentId"))


def _with_tags(block: pa.Table, rows: RawRows) -> pa.Table:
    """Adds each term as a `name`. A fully specified one loses its `tag`, which becomes a type."""
    full = pc.if_else(pc.equal(block["typeId"], FULL_NAME), block["term"], None)
    name, tag = pc.extract_regex(full, _TAGGED).flatten()
    block = block.append_column("name", pc.coalesce(name, block["term"])).append_column("tag", tag)
    typed = block.filter(pc.and_(_in_language(block, "en"), tag.is_valid()))
    rows.add_columns("types", typed["conceptId"], typed["tag"])
    return block


def _add_retired_ids(associations: Components, rows: RawRows, notes: Notes) -> None:
    concepts = _concepts(notes)
    for records, block in associations.active(Tally()):
        block = block.filter(pc.is_in(block["refsetId"], pa.array([REPLACED_BY, SAME_AS])))
        block = block.filter(_are_active(concepts, records, block, "targetComponentId"))
        old, new = block["referencedComponentId"], block["targetComponentId"]
        rows.add_columns("xrefs", new, ALTERNATIVE, old)


def _add_relationships(relationships: Components, rows: RawRows, notes: Notes) -> None:
    if rows.names_only:
        return
    words = {row["conceptId"]: _in_words(row["name"]) for row in notes.values("attributes")}
    words[IS_A], concepts = "is a", _concepts(notes)
    for records, block in relationships.active(rows.tally):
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
