"""Reads OMOP's vocabulary tables, as Athena packs them or as a database exports them.

An id is a `concept_id`, its type is the domain, and its cross-reference is its code. Rows with an
`invalid_reason` are left out, and a synonym or a relation is kept only if its concepts are.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Annotated, Literal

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
from keblm_ray.sources.tables import PREFERRED, SYNONYM, XREF, RawRows

COLUMNS = {
    "concept": ("concept_id", "concept_name", "domain_id", "vocabulary_id", "invalid_reason"),
    "concept_synonym": ("concept_id", "concept_synonym_name", "language_concept_id"),
    "concept_relationship": ("concept_id_1", "concept_id_2", "relationship_id", "invalid_reason"),
    "relationship": ("relationship_id", "relationship_name"),
}
ENGLISH, UNSTATED = 4180186, ["0", "4093769"]
"""Languages are concepts too. Older releases have the last for English."""
NULLS = ["", "NA", "NULL", "\\N"]
"""R and databases write these for an empty cell."""
_TABLE = re.compile(rf"(?i)({'|'.join(COLUMNS)})([-_]?(?:part[-_]?)?\d+)?(\.\w+)*")
_ORIGIN = re.compile(r"\s*\([^()]*\)$")
"""A relation's name may end in its origin, as in "Has finding site (SNOMED)"."""

Filter = Annotated[list[str], Field(min_length=1)] | None
Files = dict[str, list[InputFile]]


class DenseIds:
    """Holds a set of ids, with a bit for each 32-bit number.

    OMOP's ids lie close together, so few of its pages are ever used. A search among ten million
    sorted ids would wait for memory at most of its steps.
    """

    LIMIT = 2**32

    def __init__(self, parts: Iterable[Integers]) -> None:
        self._bits = np.zeros(self.LIMIT // 8, np.uint8)
        for ids in parts:
            np.bitwise_or.at(self._bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))

    def has(self, ids: Integers) -> NDArray[np.bool_]:
        return (self._bits[ids >> 3] >> (ids & 7) & 1).astype(bool)


class Omop(PiecewiseSource):
    tables = ("concepts", "names", "triples", "xrefs")
    file_names = (r".*\.(csv|tsv|txt|parquet|xlsx)",)
    terms = "OHDSI's Standardized Vocabularies. Each vocabulary has its own terms."

    version = 2
    correction = (
        "Version 1 read LOINC's lists of keywords as names, and 0, which means no match, as a "
        "concept."
    )

    format: Literal["omop"] = "omop"
    namespace: Name = "omop"
    vocabularies: Filter = None
    """Keep only these values of `vocabulary_id`, such as `[SNOMED, RxNorm]`, in any case."""
    domains: Filter = None
    """Keep only these values of `domain_id`, such as `[Condition, Drug]`."""
    standard: bool = False
    """Keep only the standard concepts."""
    languages: list[int] = Field(default=[ENGLISH])
    """The values of `language_concept_id` whose synonyms are names. The default is English."""
    quoting: bool = False
    """Whether files with tabs quote their cells, as pandas and R do. Athena's do not."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        has_triples = "concept_relationship" in _by_table(self.inputs()[0])
        return tuple(name for name in self.tables if has_triples or name != "triples")

    def inputs(self) -> list[Input]:
        """Returns one input, since rows depend on concepts. No table of patients is opened."""
        files = self.files()
        files = files if len(files) == 1 else list(filter(_table_of, files))
        if "concept" not in _by_table(tuple(files)):
            raise InputError(f"{self.path} has no table CONCEPT. Give the folder that has it.")
        return [tuple(files)]

    def pieces(self, input: Input, size: float) -> list[list[Piece]]:
        files = _by_table(input)

        def each(table: str, add: Callable[..., None], *more: object) -> list[Piece]:
            found = portions(files[table], size, lambda file: table_cuts(self._open(file, table)))
            return [partial(add, portion, *more) for portion in found]

        synonyms = each("concept_synonym", self._add_synonyms)
        relations = each("concept_relationship", self._add_relationships, files["relationship"])
        return [each("concept", self._add_concepts), [self._check_filters, *synonyms, *relations]]

    def _add_concepts(self, files: list[InputFile], rows: RawRows, notes: Notes) -> None:
        """Adds the concepts that pass the filters. It notes their ids, and LOINC's apart."""
        filters, tally = {"vocabulary_id": self.vocabularies, "domain_id": self.domains}, rows.tally
        needed = ["standard_concept"] * self.standard
        for records, block in self._blocks(files, "concept", needed, optional=["concept_code"]):
            tally.records += len(block)
            for column, wanted in filters.items():
                if wanted:
                    notes.add_values(column, block[column].unique().to_pylist())
            block = tally.keep(block, _is_valid(records, block), "invalid concept")
            for column, wanted in filters.items():
                if wanted:
                    is_wanted = pc.is_in(pc.utf8_upper(block[column]), pc.utf8_upper(wanted))
                    reason = f"concept of another {column.removesuffix('_id')}"
                    block = tally.keep(block, is_wanted, reason)
            if self.standard:
                is_standard = pc.equal(pc.ascii_upper(block["standard_concept"]), "S")
                block = tally.keep(block, is_standard, "concept that is not standard")
            # Athena leaves CPT-4's names empty until its script has fetched them.
            is_named = pc.not_equal(block["concept_name"], "")
            block = tally.keep(block, is_named, "concept without a name", suspicious=True)
            ids = _ids(records, block, "concept_id")
            block, ids = tally.keep(block, ids != 0, "concept 0, for no match"), ids[ids != 0]
            notes.add_ids("concepts", ids)
            notes.add_ids("loinc", ids[pc.equal(block["vocabulary_id"], "LOINC").to_numpy()])
            _add_concept_rows(block, rows)

    def _check_filters(self, rows: RawRows, notes: Notes) -> None:
        for key, column in ("vocabularies", "vocabulary_id"), ("domains", "domain_id"):
            seen = set(notes.values(column))
            for value in getattr(self, key) or ():
                if value.upper() not in map(str.upper, seen):
                    known = ", ".join(sorted(seen)[:200])
                    raise InputError(f"{key}: no concept is of {value}. The files have {known}.")

    def _add_synonyms(self, files: list[InputFile], rows: RawRows, notes: Notes) -> None:
        kept, loinc = DenseIds(notes.ids("concepts")), DenseIds(notes.ids("loinc"))
        languages = [*map(str, self.languages), *(UNSTATED + NULLS) * (ENGLISH in self.languages)]
        for records, block in self._blocks(files, "concept_synonym"):
            rows.tally.records += len(block)
            is_kept = kept.has(_ids(records, block, "concept_id"))
            block = rows.tally.keep(block, is_kept, "synonym of a concept that is left out")
            is_wanted = pc.is_in(block["language_concept_id"], pa.array(languages, pa.string()))
            block = rows.tally.keep(block, is_wanted, "synonym in another language")
            is_named = pc.not_equal(block["concept_synonym_name"], "")
            block = rows.tally.keep(block, is_named, "empty synonym", suspicious=True)
            is_name = ~_is_keywords(records, block, loinc)
            block = rows.tally.keep(block, is_name, "LOINC's list of keywords")
            rows.add_columns("names", block["concept_id"], block["concept_synonym_name"], SYNONYM)

    def _add_relationships(
        self, files: list[InputFile], kinds: list[InputFile], rows: RawRows, notes: Notes
    ) -> None:
        if rows.names_only:
            return
        kept, names = DenseIds(notes.ids("concepts")), dict[str, str]()
        for _, block in self._blocks(kinds, "relationship"):
            names.update(zip(block[0].to_pylist(), block[1].to_pylist(), strict=True))
        for records, block in self._blocks(files, "concept_relationship"):
            rows.tally.records += len(block)
            block = rows.tally.keep(block, _is_valid(records, block), "invalid relation")
            differ = pc.not_equal(block["concept_id_1"], block["concept_id_2"])
            block = rows.tally.keep(block, differ, "relation of a concept to itself")
            head, tail = (_ids(records, block, f"concept_id_{end}") for end in (1, 2))
            are_kept = kept.has(head) & kept.has(tail)
            block = rows.tally.keep(block, are_kept, "relation of a concept that is left out")
            ids = block["relationship_id"]
            words = map_distinct(ids, lambda id: _in_words(id, names.get(id, "")))
            rows.add_columns("triples", block["concept_id_1"], words, block["concept_id_2"])

    def _blocks(
        self,
        files: list[InputFile],
        table: str,
        needed: Sequence[str] = (),
        optional: Sequence[str] = (),
    ) -> Blocks:
        for file in files:
            records = self._open(file, table, needed)
            columns = [*COLUMNS[table], *needed, *filter(records.has, optional)]
            yield from read_blocks(records, columns)

    def _open(self, file: InputFile, table: str, needed: Sequence[str] = ()) -> Records:
        return open_release_table(file, [*COLUMNS[table], *needed], quoting=self.quoting)


def _add_concept_rows(block: pa.Table, rows: RawRows) -> None:
    rows.add_columns("names", block["concept_id"], block["concept_name"], PREFERRED)
    rows.add_columns("types", block["concept_id"], block["domain_id"])
    doubled = pc.match_substring_regex(block["concept_name"], '^".*"".*"$')
    rows.tally.doubt("name that seems quoted, which quoting: true undoes", pc.sum(doubled).as_py())
    if "concept_code" in block.column_names:
        block = block.filter(pc.not_equal(block["concept_code"], ""))
        codes = pc.binary_join_element_wise(block["vocabulary_id"], block["concept_code"], ":")
        rows.add_columns("xrefs", block["concept_id"], XREF, codes)


def _table_of(file: InputFile) -> str | None:
    """Names a file's table by the file's name, or its folder's, as in `concept/part-0.parquet`."""
    is_part = file.is_named(r"(part|data|\d).*")
    folders = (name for name in reversed(file.folder.split("/")) if "=" not in name)
    found = _TABLE.fullmatch(next(folders, "") if is_part else file.name)
    return found[1].lower() if found else None


def _by_table(input: Input) -> Files:
    """Groups files by table. One that is given alone holds the concepts, whatever its name."""
    files = defaultdict(list)
    for file in input:
        files[_table_of(file) or "concept"].append(file)
    return files


def _ids(records: Records, block: pa.Table, column: str) -> Integers:
    return parse_integers(records, block, column, DenseIds.LIMIT)


def _is_keywords(records: Records, block: pa.Table, loinc: DenseIds) -> NDArray[np.bool_]:
    """Finds LOINC's RELATEDNAMES2, which OHDSI loads as one synonym: "Bld; Blood; Chemistry"."""
    is_list = pc.count_substring(block["concept_synonym_name"], ";").to_numpy() > 1
    if is_list.any():
        is_list &= loinc.has(_ids(records, block, "concept_id"))
    return is_list


def _is_valid(records: Records, block: pa.Table) -> pa.ChunkedArray:
    reasons = pc.ascii_upper(block["invalid_reason"])
    is_known = pc.is_in(reasons, pa.array(["D", "U", *NULLS]))
    refuse_rows(records, block, pc.invert(is_known), "invalid_reason is not D, U or empty")
    return pc.is_in(reasons, pa.array(NULLS))


def _in_words(id: str, name: str) -> str:
    """Prefers the name, since an id is cut to 20 characters, unless the name is no verb."""
    name = _ORIGIN.sub("", name)
    first, space, rest = (id if not name or name.endswith(" map") else name).partition(" ")
    return (first.lower() if first.istitle() else first) + space + rest
