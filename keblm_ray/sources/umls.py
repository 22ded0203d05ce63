"""The UMLS Metathesaurus: names, definitions, relations and semantic types."""

import html
import re
import string
from collections import defaultdict
from functools import cached_property
from typing import Annotated, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, StringConstraints

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.files import find_files, plain_name
from keblm_ray.sources.rrf import read_rrf
from keblm_ray.sources.tables import RAW, RawRows, Tables, Tally, settle, strings
from keblm_ray.store import Location

# Each file's columns. Those that we read are in capitals.
COLUMNS = {
    "MRCONSO": "CUI LAT TS lui STT sui ISPREF AUI saui scui sdui SAB tty code STR srl SUPPRESS cvf",
    "MRDEF": "CUI AUI atui satui SAB DEF SUPPRESS cvf",
    "MRREL": "CUI1 aui1 stype1 REL CUI2 aui2 stype2 RELA rui srui SAB sl rg dir SUPPRESS cvf",
    "MRSTY": "CUI tui stn STY atui cvf",
}
FILLS = {"MRCONSO": ("concepts", "names"), "MRDEF": ("descriptions",), "MRREL": ("triples",)}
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
# By name, because definitions also compare: "a level <5 or >10", "T<B and B>C".
_INLINE = "a|b|i|u|em|strong|sub|sup|span|font|small|abbr|cite|code"
_BLOCKS = "p|br|hr|ul|ol|li|dl|dt|dd|h[1-6]|div|table|tbody|thead|tr|td|th|img|blockquote"
_ATTRIBUTES = r"""(?:\s+[\w:-]++\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>]++))*+"""
_TAG = re.compile(rf"</?(?:{_INLINE}|({_BLOCKS})){_ATTRIBUTES}\s*/?>", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,32};")

Codes = Annotated[
    list[Annotated[str, StringConstraints(to_upper=True)]], Field(min_length=1, max_length=1000)
]


class Umls(Source):
    tables = ("concepts", "names", "descriptions", "triples")
    file_names = r"MR(CONSO|DEF|REL|STY)\.RRF(\.[a-z]{2})?"
    terms = "The UMLS licence, and further terms for some vocabularies."
    raw = RAW | {
        "definitions": strings("concept_id", "atom", "text"),
        "foreign_atoms": strings("concept_id", "atom"),
    }

    format: Literal["umls"] = "umls"
    namespace: Name = "umls"
    languages: Codes = Field(default=["ENG"])
    """Of names and definitions. A concept's preferred name is in the first language that it has."""
    vocabularies: Codes | None = None
    """Values of `SAB`, such as `[MSH]`, for names, definitions and relations. By default all."""
    suppressed: bool = False
    """Keep the rows whose `SUPPRESS` is `O`, `E` or `Y`."""

    @cached_property
    def provides(self) -> tuple[str, ...]:
        return tuple(table for parts in self.inputs() for table in FILLS.get(_kind(parts[0]), ()))

    def inputs(self) -> list[Input]:
        parts: dict[str, list[Location]] = defaultdict(list)
        for file in find_files(self.path, self.file_names):
            parts[_kind(file)].append(file)
        if "MRCONSO" not in parts:
            raise InputError(f"{self.path} has no MRCONSO.RRF. Give the release's META folder.")
        for kind, files in parts.items():
            _check_parts(kind, files)
        return [tuple(files) for files in parts.values()]

    def parse(self, input: Input, rows: RawRows) -> None:
        kind = _kind(input[0])
        columns = COLUMNS[kind].split()
        for block in read_rrf(input, columns, [each for each in columns if each.isupper()]):
            rows.tally.records += len(block)
            if kind == "MRSTY":
                rows.add_columns("types", block["CUI"], block["STY"])
            elif kind == "MRCONSO":
                self._add_names(block, rows)
            elif kind == "MRDEF":
                self._add_definitions(block, rows)
            else:
                self._add_relations(block, rows)
        if not rows.tally.records:
            raise InputError(f"{input[0]} is empty. Download it again, or remove it.")

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """A definition has no language of its own: it has that of the atom which it defines."""
        rows = raw["definitions"]
        is_foreign = pc.is_in(rows["atom"], raw["foreign_atoms"]["atom"])
        rows = tally.keep(rows, pc.invert(is_foreign), "definition in another language")
        is_named = pc.is_in(rows["concept_id"], raw["names"]["concept_id"])
        rows = tally.keep(rows, is_named, "definition of a concept with no name left")
        return settle(raw | {"descriptions": rows}, tally)

    def _add_names(self, block: pa.Table, rows: RawRows) -> None:
        is_wanted = pc.is_in(block["LAT"], pa.array(self.languages))
        foreign = block.filter(pc.invert(is_wanted))
        rows.add_columns("foreign_atoms", foreign["CUI"], foreign["AUI"])
        block = rows.tally.keep(block, is_wanted, "name in another language")
        block = self._filter(block, "name", "STR", rows.tally)
        # The preferred term, then its preferred form, then that string's preferred atom.
        rank = pc.index_in(block["LAT"], pa.array(self.languages)).to_numpy()
        for flag, best in ("TS", "P"), ("STT", "PF"), ("ISPREF", "Y"):
            rank = 2 * rank + pc.not_equal(pc.ascii_upper(block[flag]), best).to_numpy()
        rows.add_columns("names", block["CUI"], block["STR"], rank)

    def _add_definitions(self, block: pa.Table, rows: RawRows) -> None:
        texts = pa.array(map(strip_html, block["DEF"].to_pylist()), pa.string())
        block = self._filter(block.append_column("text", texts), "definition", "text", rows.tally)
        rows.add_columns("definitions", block["CUI"], block["AUI"], block["text"])

    def _add_relations(self, block: pa.Table, rows: RawRows) -> None:
        labels = pc.if_else(pc.equal(block["RELA"], ""), block["REL"], block["RELA"])
        block = self._filter(block.append_column("label", labels), "relation", "label", rows.tally)
        differ = pc.not_equal(block["CUI1"], block["CUI2"])
        block = rows.tally.keep(block, differ, "relation of a concept to itself")
        known = block["label"].unique()
        words = [WORDS.get(label, label.replace("_", " ")) for label in known.to_pylist()]
        relations = pa.array(words, pa.string()).take(pc.index_in(block["label"], known))
        # MRREL states the relation of the second concept to the first.
        rows.add_columns("triples", block["CUI2"], relations, block["CUI1"])

    def _filter(self, block: pa.Table, what: str, text: str, tally: Tally) -> pa.Table:
        if self.vocabularies:
            is_wanted = pc.is_in(pc.ascii_upper(block["SAB"]), pa.array(self.vocabularies))
            block = tally.keep(block, is_wanted, f"{what} from another vocabulary")
        if not self.suppressed:
            is_suppressed = pc.is_in(block["SUPPRESS"], pa.array(["O", "E", "Y"]))
            block = tally.keep(block, pc.invert(is_suppressed), f"suppressed {what}")
        return tally.keep(block, pc.not_equal(block[text], ""), f"empty {what}")


def strip_html(text: str) -> str:
    text = _TAG.sub(lambda tag: " " if tag[1] else "", text)
    return " ".join(_ENTITY.sub(lambda entity: html.unescape(entity[0]), text).split())


def _kind(file: Location) -> str:
    if (kind := file.name.partition(".")[0].upper()) not in COLUMNS:
        raise InputError(f"{file}: its name starts with none of {', '.join(COLUMNS)}.")
    return kind


def _check_parts(kind: str, files: list[Location]) -> None:
    """One whole file, or parts `.aa`, `.ab` and so on without a gap."""
    found = [plain_name(file).lower().partition(".rrf")[2] for file in files]
    letters = string.ascii_lowercase
    expected = [f".{first}{second}" for first in letters for second in letters][: len(files)]
    if found not in ([""], expected):
        raise InputError(
            f"{kind} should be one file, or parts that run from .aa without a gap, but there is "
            f"{', '.join(map(str, files))}."
        )
