"""Reads the UMLS Metathesaurus and RxNorm: names, definitions, relations and semantic types.

A concept's preferred name is chosen by the order of `languages`, and then by TS=P, STT=PF and
ISPREF=Y. RxNorm's is its own normalised name. A triple is (CUI2, relation, CUI1), where the
relation is RELA with spaces for underscores, or else REL in words.
"""

import string
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, StringConstraints

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.blocks import UnquotedText, map_distinct
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.markup import strip_html
from keblm_ray.sources.tables import (
    ALTERNATIVE,
    RAW,
    RawRows,
    Tables,
    Tally,
    drop_duplicates,
    string_schema,
)

COLUMNS = {
    "CONSO": "CUI LAT TS lui STT sui ISPREF AUI saui scui sdui SAB TTY CODE STR srl SUPPRESS cvf",
    "DEF": "CUI AUI atui satui SAB DEF SUPPRESS cvf",
    "REL": "CUI1 aui1 stype1 REL CUI2 aui2 stype2 RELA rui srui SAB sl rg dir SUPPRESS cvf",
    "STY": "CUI tui stn STY atui cvf",
}
"""Each MR or RXN file has these columns. Those that we read are in capitals."""
FILLS = {"CONSO": ("concepts", "names"), "DEF": ("descriptions",), "REL": ("triples",)}
RXNORM_SYNONYMS = ["SY", "TMSY", "PSN", "ET"]
"""These term types of RxNorm are not a concept's normalised name."""
WORDS = {
    "isa": "is a",
    "inverse_isa": "has subtype",
    "AQ": "is an allowed qualifier of",
    "CHD": "is a child of",
    "PAR": "is a parent of",
    "QB": "can be qualified by",
    "RB": "is broader than",
    "RL": "is like",
    "RN": "is narrower than",
    "RO": "is related to",
    "RQ": "is possibly a synonym of",
    "RU": "is related to",
    "SIB": "is a sibling of",
    "SY": "is a synonym of",
    "XR": "is not related to",
}
Codes = Annotated[
    list[Annotated[str, StringConstraints(to_upper=True)]], Field(min_length=1, max_length=1000)
]


class Umls(Source):
    tables: ClassVar[tuple[str, ...]] = ("concepts", "names", "descriptions", "triples")
    file_names = (r"MR(CONSO|DEF|REL|STY)\.RRF(\.[a-z]{2})?", r"RXN(CONSO|REL|STY)\.RRF")
    terms = "The UMLS licence, and further terms for some vocabularies."
    raw = RAW | {
        "definitions": string_schema("concept_id", "atom", "text"),
        "foreign_atoms": string_schema("concept_id", "atom"),
    }
    version = 3
    correction = (
        "Version 1 left escapes such as &#x7C; in names, and read 10⁹ in definitions as 109. "
        "Version 2 passed over an empty part of a split file."
    )

    format: Literal["umls"] = "umls"
    namespace: Name = "umls"
    languages: Codes = Field(default=["ENG"])
    """The languages of names and definitions. A preferred name is in the first that has one."""
    vocabularies: Codes | None = None
    """Keep only the names, definitions and relations of these values of `SAB`, such as `[MSH]`."""
    suppressed: bool = False
    """Keep the rows whose `SUPPRESS` is `O`, `E` or `Y`."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        return tuple(table for parts in self.inputs() for table in FILLS.get(_kind(parts[0]), ()))

    def inputs(self) -> list[Input]:
        files, parts = self.files(), defaultdict[str, list[InputFile]](list)
        # RxNorm's full release has a subset of itself in this folder.
        full = [file for file in files if not file.folder.endswith("/prescribe/rrf")]
        for file in full or files:
            parts[_kind(file)].append(file)
        if "CONSO" not in parts:
            problem = "has no MRCONSO.RRF or RXNCONSO.RRF. Give the release's META or rrf folder"
            raise InputError(f"{self.path} {problem}.")
        for one_table in parts.values():
            _check_parts(one_table)
        return list(map(tuple, parts.values()))

    def parse(self, input: Input, rows: RawRows) -> None:
        if problem := next(filter(None, map(InputFile.diagnose, input)), None):
            raise InputError(problem)  # An empty part may leave no other trace.
        kind, unseen = _kind(input[0]), set(self.vocabularies or ())
        for block in _blocks(input):
            rows.tally.records += len(block)
            if kind == "STY":
                rows.add_columns("types", block["CUI"], block["STY"])
            elif kind == "CONSO":
                unseen.difference_update(pc.ascii_upper(block["SAB"].unique()).to_pylist())
                self._add_names(self._names_in(block, rows, is_rxnorm(input[0])), rows)
            elif kind == "DEF":
                self._add_definitions(block, rows)
            else:
                self._add_relations(block, rows)
        if not rows.tally.records:
            raise input[0].error("has no rows. Download it again, or remove it")
        for vocabulary in sorted(unseen) if kind == "CONSO" else ():
            rows.tally.doubt(f"vocabulary without any name: {vocabulary}")

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """Filters definitions too, which have the language of the atom that they define."""
        rows = raw["definitions"]
        is_foreign = pc.is_in(rows["atom"], raw["foreign_atoms"]["atom"])
        rows = tally.keep(rows, pc.invert(is_foreign), "definition in another language")
        is_named = pc.is_in(rows["concept_id"], raw["names"]["concept_id"])
        rows = tally.keep(rows, is_named, "definition of a concept with no name left")
        return super().settle(raw | {"descriptions": rows}, tally)

    def _add_names(self, names: pa.Table, rows: RawRows) -> None:
        rows.add_columns("names", names["CUI"], names["name"], names["rank"])

    def _names_in(self, block: pa.Table, rows: RawRows, from_rxnorm: bool) -> pa.Table:
        """Returns the rows that are wanted, each with its `name` and `rank`."""
        is_wanted = pc.is_in(block["LAT"], pa.array(self.languages))
        foreign = block.filter(pc.invert(is_wanted))
        rows.add_columns("foreign_atoms", foreign["CUI"], foreign["AUI"])
        block = rows.tally.keep(block, is_wanted, "name in another language")
        block = self._filter(block, "name", "STR", rows.tally)
        rank = pc.index_in(block["LAT"], pa.array(self.languages)).to_numpy()
        for is_best in _marks_of_preference(block, from_rxnorm):
            rank = 2 * rank + np.logical_not(is_best.to_numpy())
        names = block["STR"].combine_chunks()
        has_markup = pc.match_substring_regex(names, "&#?[0-9A-Za-z]+;|</")
        plain = pa.array(map(strip_html, names.filter(has_markup).to_pylist()), pa.string())
        block = block.append_column("name", pc.replace_with_mask(names, has_markup, plain))
        return block.append_column("rank", pa.array(rank, pa.int16()))

    def _add_definitions(self, block: pa.Table, rows: RawRows) -> None:
        texts = pa.array(map(strip_html, block["DEF"].to_pylist()), pa.string())
        block = self._filter(block.append_column("text", texts), "definition", "text", rows.tally)
        rows.add_columns("definitions", block["CUI"], block["AUI"], block["text"])

    def _add_relations(self, block: pa.Table, rows: RawRows) -> None:
        labels = pc.if_else(pc.equal(block["RELA"], ""), block["REL"], block["RELA"])
        block = self._filter(block.append_column("label", labels), "relation", "label", rows.tally)
        has_concepts = pc.and_(pc.not_equal(block["CUI1"], ""), pc.not_equal(block["CUI2"], ""))
        block = rows.tally.keep(block, has_concepts, "relation between atoms, not concepts")
        differ = pc.not_equal(block["CUI1"], block["CUI2"])
        block = rows.tally.keep(block, differ, "relation of a concept to itself")
        words = map_distinct(block["label"], lambda rel: WORDS.get(rel, rel.replace("_", " ")))
        # MRREL states the relation of the second concept to the first.
        rows.add_columns("triples", block["CUI2"], words, block["CUI1"])

    def _filter(self, block: pa.Table, what: str, text: str, tally: Tally) -> pa.Table:
        if self.vocabularies:
            is_wanted = pc.is_in(pc.ascii_upper(block["SAB"]), pa.array(self.vocabularies))
            block = tally.keep(block, is_wanted, f"{what} from another vocabulary")
        if not self.suppressed:
            is_suppressed = pc.is_in(block["SUPPRESS"], pa.array(["O", "E", "Y"]))
            block = tally.keep(block, pc.invert(is_suppressed), f"suppressed {what}")
        return tally.keep(block, pc.not_equal(block[text], ""), f"empty {what}")


class UmlsNames(Umls):
    """Reads UMLS as a dictionary: its names alone, under CUIs or its vocabularies' codes."""

    tables = (*Umls.tables, "xrefs")
    raw = Umls.raw | {"codes": string_schema("code", "vocabulary", "cui")}

    ids: Literal["cui", "code"] = "cui"
    """`code` is each vocabulary's own id, such as SNOMED CT's."""

    def inputs(self) -> list[Input]:
        return [parts for parts in super().inputs() if parts[0].is_named("(MR|RXN)CONSO.*")]

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """Puts the vocabulary in front of a code that two of them use for different things."""
        if self.ids == "code":
            codes = raw["codes"]  # Row for row with the names.
            is_shared = pc.is_in(codes["code"], _ambiguous_codes(codes))
            prefixed = pc.binary_join_element_wise(codes["vocabulary"], codes["code"], ":")
            ids = pc.if_else(is_shared, prefixed, codes["code"])
            kinds = pa.repeat(ALTERNATIVE, len(ids))
            bare = pa.table([ids, kinds, codes["code"]], schema=RAW["xrefs"])
            xrefs = drop_duplicates(bare.filter(is_shared), ["concept_id"])
            raw = raw | {"names": raw["names"].set_column(0, "concept_id", ids), "xrefs": xrefs}
        return super().settle(raw, tally)

    def _add_names(self, names: pa.Table, rows: RawRows) -> None:
        if self.ids == "cui":
            return super()._add_names(names, rows)
        has_code = pc.invert(pc.is_in(names["CODE"], pa.array(["NOCODE", ""])))
        names = rows.tally.keep(names, has_code, "name without a code")
        rows.add_columns("names", names["CODE"], names["name"], names["rank"])
        return rows.add_columns("codes", names["CODE"], names["SAB"], names["CUI"])


def is_rxnorm(file: InputFile) -> bool:
    return file.name.upper().startswith("RXN")


def _blocks(parts: Input) -> Iterator[pa.Table]:
    """Reads Rich Release Format, whose fields each end in a bar, with no header or quoting."""
    columns = COLUMNS[_kind(parts[0])].split()
    text = UnquotedText(parts, "|", len(columns) + 1, f"{len(columns)} fields, each ending in |")
    return text.blocks({name: place for place, name in enumerate(columns) if name.isupper()})


def _marks_of_preference(names: pa.Table, from_rxnorm: bool) -> list[pa.ChunkedArray]:
    """Returns masks of the names that are preferred in each respect, the weightiest first."""
    if from_rxnorm:  # It leaves the Metathesaurus's flags empty.
        is_synonym = pc.is_in(names["TTY"], pa.array(RXNORM_SYNONYMS))
        return [pc.equal(names["SAB"], "RXNORM"), pc.invert(is_synonym)]
    # The preferred term, then its preferred form, then that string's preferred atom.
    flags = {"TS": "P", "STT": "PF", "ISPREF": "Y"}
    return [pc.equal(pc.ascii_upper(names[flag]), best) for flag, best in flags.items()]


def _kind(file: InputFile) -> str:
    name = file.name.partition(".")[0].upper()
    kind = name.removeprefix("RXN" if is_rxnorm(file) else "MR")
    if kind == name or kind not in COLUMNS:
        raise file.error("is none of MRCONSO, MRDEF, MRREL and MRSTY, or their RXN forms, by name")
    return kind


def _check_parts(files: list[InputFile]) -> None:
    """Refuses all but one whole file, or parts `.aa`, `.ab` and so on without a gap."""
    found = [file.plain_name.lower().partition(".rrf")[2] for file in files]
    letters = string.ascii_lowercase
    expected = [f".{first}{second}" for first in letters for second in letters][: len(files)]
    if found not in ([""], expected):
        raise InputError(
            f"{files[0].name.partition('.')[0]} should be one file, or parts that run from .aa "
            f"without a gap, but there is {', '.join(map(str, files))}."
        )


def _ambiguous_codes(codes: pa.Table) -> pa.ChunkedArray:
    """Returns the codes for which no one concept is in all the vocabularies that have the code."""
    count = [("vocabulary", "count_distinct")]
    in_all = codes.group_by("code").aggregate(count)
    in_one = codes.group_by(["code", "cui"]).aggregate(count).drop_columns("cui")
    return in_all.join(in_one, in_all.column_names, join_type="left anti")["code"]
