"""SNOMED CT: an RF2 release, or an edition together with its extensions."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.reading.records import Records
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.numeric_ids import Numbers, SparseIds, numbers
from keblm_ray.sources.relations import replaced
from keblm_ray.sources.rf2 import FILE_NAMES, Release
from keblm_ray.sources.tables import ALTERNATIVE, RawRows
from keblm_ray.sources.tally import Tally

FULL_NAME, DEFINITION = "900000000000003001", "900000000000550004"
PREFERRED, US_ENGLISH, IS_A = "900000000000548007", "900000000000509007", "116680003"
REPLACED_BY, SAME_AS = "900000000000526001", "900000000000527005"
_TAGGED = r"^(?P<name>.*\S)\s+\((?P<tag>[^()]+)\)$"
"""A fully specified name, such as "Fever (finding)"."""
_VERBAL = re.compile(
    r"(has|is|using|plays|occurs|inheres|interprets|characterizes|precedes|towards)\b.*"
    r"|(.* )?(of|on|to|with|in|for|by|as|after|before|during)( \(.*\))?"
)
"""An attribute that can stand between two concepts as it is. Others need "has" in front."""


class Snomed(Source):
    tables = ("concepts", "names", "descriptions", "triples", "xrefs")
    file_names = FILE_NAMES
    terms = "The SNOMED CT Affiliate License, of SNOMED International."

    format: Literal["snomed"] = "snomed"
    namespace: Name = "snomed"
    language: str = "en"
    """The `languageCode` of its names and definitions."""
    language_set: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The id of the language reference set whose preferred terms come first, such as
    900000000000508004 for British English. By default US English's, and then any other's."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        has_triples = Release(self.files()).has("relationship")
        return tuple(name for name in self.tables if has_triples or name != "triples")

    def inputs(self) -> list[Input]:
        """One, since each file says which rows of the next count."""
        return [tuple(self.files())]

    def parse(self, input: Input, rows: RawRows) -> None:
        release = Release(input)
        if not release.has("description"):
            raise input[0].error("comes without descriptions. Give the release's whole folder")
        concepts = None
        if release.has("concept"):
            concepts = SparseIds(
                numbers(*each, "id") for each in release.active("concept", rows.tally)
            )
        else:
            rows.tally.doubt("source without its file of concepts, so retired ones have names too")
        attributes = self._add_descriptions(release, concepts, rows)
        _add_retired_ids(release, concepts, rows)
        if not rows.names_only:
            _add_relationships(release, concepts, attributes, rows)

    def _add_descriptions(
        self, release: Release, concepts: SparseIds | None, rows: RawRows
    ) -> dict[str, str]:
        """Returns the English name of each attribute, by its id."""
        (first, others), attributes = self._preferred(release), dict[str, str]()
        languages, tally = set[str](), rows.tally
        for records, block in release.active("description", tally):
            is_active = _are_in(concepts, records, block, "conceptId")
            block = tally.keep(block, is_active, "description of an inactive concept")
            block = _with_tags(block, rows)
            own = block.filter(
                pc.and_(_in_language(block, "en"), pc.equal(block["tag"], "attribute"))
            )
            attributes.update(
                zip(own["conceptId"].to_pylist(), own["name"].to_pylist(), strict=True)
            )
            languages.update(pc.ascii_lower(block["languageCode"].unique()).to_pylist())
            is_wanted = _in_language(block, self.language)
            block = tally.keep(block, is_wanted, "description in another language")
            is_filled = pc.not_equal(block["name"], "")
            block = tally.keep(block, is_filled, "empty description", suspicious=True)

            is_definition = pc.equal(block["typeId"], DEFINITION)
            definitions, names = block.filter(is_definition), block.filter(pc.invert(is_definition))
            rows.add_columns("descriptions", definitions["conceptId"], definitions["name"])
            ids, is_full = numbers(records, names, "id"), pc.equal(names["typeId"], FULL_NAME)
            rank = np.select([is_full.to_numpy(), first.has(ids), others.has(ids)], [2, 0, 1], 3)
            rows.add_columns("names", names["conceptId"], names["name"], rank)
        if languages and self.language.lower() not in languages:
            raise InputError(f"language: the release has only {', '.join(sorted(languages))}.")
        return attributes

    def _preferred(self, release: Release) -> tuple[SparseIds, SparseIds]:
        """The descriptions that the chosen language set prefers, and those that any other does."""
        by_set = defaultdict[str, list[Numbers]](list)
        for records, block in release.active("language set's row", Tally()):
            block = block.filter(pc.equal(block["acceptabilityId"], PREFERRED))
            for id in block["refsetId"].unique().to_pylist():
                own = block.filter(pc.equal(block["refsetId"], id))
                by_set[id].append(numbers(records, own, "referencedComponentId").copy())
        if self.language_set and self.language_set not in by_set:
            raise InputError(f"language_set: the release has {', '.join(by_set) or 'none'}.")
        chosen = SparseIds(by_set.pop(self.language_set or US_ENGLISH, []))
        others = (ids[~chosen.has(ids)] for own in by_set.values() for ids in own)
        return chosen, SparseIds(others)


def _with_tags(block: pa.Table, rows: RawRows) -> pa.Table:
    """With each term as a `name`. A fully specified one loses its `tag`, which becomes a type."""
    full = pc.if_else(pc.equal(block["typeId"], FULL_NAME), block["term"], None)
    name, tag = pc.extract_regex(full, _TAGGED).flatten()
    block = block.append_column("name", pc.coalesce(name, block["term"])).append_column("tag", tag)
    typed = block.filter(pc.and_(_in_language(block, "en"), tag.is_valid()))
    rows.add_columns("types", typed["conceptId"], typed["tag"])
    return block


def _add_retired_ids(release: Release, concepts: SparseIds | None, rows: RawRows) -> None:
    for records, block in release.active("association", Tally()):
        block = block.filter(pc.is_in(block["refsetId"], pa.array([REPLACED_BY, SAME_AS])))
        block = block.filter(_are_in(concepts, records, block, "targetComponentId"))
        old, new = block["referencedComponentId"], block["targetComponentId"]
        rows.add_columns("xrefs", new, ALTERNATIVE, old)


def _add_relationships(
    release: Release, concepts: SparseIds | None, attributes: dict[str, str], rows: RawRows
) -> None:
    words = {id: _in_words(name) for id, name in attributes.items()} | {IS_A: "is a"}
    for records, block in release.active("relationship", rows.tally):
        head, tail = (
            _are_in(concepts, records, block, end) for end in ("sourceId", "destinationId")
        )
        block = rows.tally.keep(block, head & tail, "relationship of an inactive concept")
        block = block.append_column("words", replaced(block["typeId"], words.get))
        reason = "relationship whose type has no name in these files"
        block = rows.tally.keep(block, block["words"].is_valid(), reason, suspicious=True)
        rows.add_columns("triples", block["sourceId"], block["words"], block["destinationId"])


def _in_words(attribute: str) -> str:
    name = attribute[0].lower() + attribute[1:]
    return name if _VERBAL.fullmatch(name) else f"has {name}"


def _in_language(block: pa.Table, language: str) -> pa.ChunkedArray:
    return pc.equal(pc.ascii_lower(block["languageCode"]), language.lower())


def _are_in(
    concepts: SparseIds | None, records: Records, block: pa.Table, column: str
) -> np.ndarray:
    ids = numbers(records, block, column)
    return np.ones(len(ids), bool) if concepts is None else concepts.has(ids)
