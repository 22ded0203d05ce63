"""Reads a source as a linker's dictionary, and finds the format of one that is only a path."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PlainValidator, SerializeAsAny, ValidationInfo

from keblm_ray.config.settings import Context, Name, Settings, as_sha256, key_error, validate
from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import ANY_NAME, NOT_NOTES, InputFile, find_files
from keblm_ray.sources.reading.locating import locate
from keblm_ray.sources.reading.records import (
    TABLE_SUFFIXES,
    NoHeaderError,
    best_grids,
    count_filled,
    count_title_lines,
    find_header,
    is_code,
    is_word_above_codes,
    known_encoding,
)
from keblm_ray.sources.reading.sheets import WORKBOOKS, Grid, Row, Sheet
from keblm_ray.sources.table import doubt_converted_cells
from keblm_ray.sources.tables import ALTERNATIVE, SCHEMAS, SYNONYM, RawRows
from keblm_ray.sources.umls import UmlsNames
from keblm_ray.store import Location

log = logging.getLogger(__name__)

_XML_PROLOGUE = rb"(?:<[?!](?:[^<>]*+>|[^<>]*+(?=<))[\]>\s]*+)*+"
_BY_CONTENT = {
    rb"format-version:|(?:[^\n]*+\n)*?\[Term\]": "obo",
    _XML_PROLOGUE + rb"<(?:\w+:)?RDF[\s>/]": "obo",
    rb'\{\s*"graphs"\s*:': "obo",
    _XML_PROLOGUE + rb"<ICD10CM\.tabular[\s>/]": "icd10cm",
    rb"(?:\d{5} )?[A-Z][\dA]\w(?=[\w ]{4} \S)\w* {2,}\S": "icd10cm",
    rb"id\teffectiveTime\tactive\t": "snomed",
    rb'(?i:"?concept_id\W+concept_name\W+domain_id\W+vocabulary_id\b)': "omop",
    rb"C?\d+\|[A-Z]{3}\|(?:[^|\n]*\|){16}\r?(?:\n|$)": "umls",
}
"""These patterns tell a format by a file's first bytes."""
_RELEASES = {
    "umls": r"META|MRCONSO.*|RXNCONSO\.RRF",
    "snomed": r"x?sct2_Description_.*",
    "omop": r"CONCEPT\.parquet",
}
"""A file with such a name tells the format of the folder or the archive that it is in."""
_BY_NAME = {"obo": r".*\.(obo|owl|rdf)", "ctd": r"CTD_.*", "hpoa": r".*\.hpoa"} | _RELEASES
_BY_SUFFIX = {"biosyn": r".*\.txt", "table": f".*({'|'.join(map(re.escape, TABLE_SUFFIXES))})"}
"""These serve for a glob, and for a file that has no first line to look at."""
_TABLE_KEYS = {"columns", "split", "where", "unless", "header", "delimiter", "sheet", "root"}

COLUMNS = ["concept_id", "name"]
_ID_TITLE = re.compile(
    r"\D*(?:(?i:(?:\b|_)(?:concept_?)?(?:id|code|cui|identifier))|[a-z]I[Dd])"
    r"|(?i:concept|key|icd[-_ ]?(?:9|1[01])[-_ ]?(?:cm|pcs)?[-_ ]?(?:code)?)"
)
_NAME_TITLE = re.compile(
    r"(?i)((preferred|concept|long|short)[ _]?)?(name|term|label|synonym|title|text|description)s?"
)
_FIXED_WIDTH = re.compile(r"\S*\d\S*( {2,}\S| [A-Z][a-z]+ \w)")
"""A comma further on may make one cell of a code and a name that spaces separate."""
_ADVICE = (
    "Title its columns concept_id and name. Or name them with the key columns, as in "
    "columns.concept_id=code, or number them, as in columns.concept_id=1 with header=true or false"
)


class TwoColumns(Source):
    """Reads a plain dictionary, which has an id and a name on each line, with a header or without.

    The id comes first, unless a header says otherwise. Where it is not clear whether a line is the
    header, or which separator the file has, the file is refused, and `format: table` reads it.
    """

    tables = ("names",)
    file_names = (rf"{NOT_NOTES}.*\.(csv|tsv|txt)", r".*\.xlsx")
    version = 3
    correction = (
        "Version 1 read a header such as ICD10 as a concept. Version 2 could take one of the first "
        "rows for a header, and chose between two separators that split a file equally well."
    )

    format: Literal["two-column"] = "two-column"
    namespace: Name = "table"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for _, (id, name) in _open_two_columns(file).rows(COLUMNS):
            rows.tally.records += 1
            doubt_converted_cells(id, name, rows.tally)
            rows.add_text("names", id, name if id else "", SYNONYM)


def _open_two_columns(file: InputFile) -> Sheet:
    grid, pairs = _first_pairs(file)
    sheet = Sheet(grid, count_title_lines(grid, 2), COLUMNS)
    first, second = ([cells[place] for _, cells in pairs] for place in (0, 1))
    for row, (line, cells) in enumerate(pairs[:3]):  # A title above the header may have two cells.
        is_below_codes = any(map(is_code, first[:row]))
        for ids, names, titles in (first, second, COLUMNS), (second, first, COLUMNS[::-1]):
            if _is_header(ids[row:], names[row]):
                if is_below_codes:
                    raise sheet.error(line, f"this looks like a header, below a row. {_ADVICE}")
                return Sheet(grid, line, titles)
        is_like_next = is_code(cells[0]) and _shape(cells[0]) in map(_shape, first[row + 1 :])
        if any(map(_NAME_TITLE.fullmatch, cells)) and not (is_below_codes or is_like_next):
            raise sheet.error(line, f"this may be a header or a row. {_ADVICE}")
    if is_word_above_codes(row[0] for row in grid.first_rows[sheet.line :] if row):
        raise sheet.error(sheet.line + 1, f"this may be a header or a row. {_ADVICE}")
    if sum(map(is_code, second)) - sum(map(is_code, first)) > len(pairs) / 2:
        raise file.error(f"seems to have its names first and its ids second. {_ADVICE}")
    return sheet


def has_names_first(titles: list[str], first: list[object], second: list[object]) -> bool:
    """Tells the order of two columns that are known to have titles: by those, or else by codes."""

    def likeness_to_ids(title: str, cells: list[object]) -> tuple[bool, bool, int]:
        codes = sum(is_code(cell) for cell in cells if isinstance(cell, str))
        return bool(_ID_TITLE.fullmatch(title)), not _NAME_TITLE.fullmatch(title), codes

    return likeness_to_ids(titles[1], second) > likeness_to_ids(titles[0], first)


def _first_pairs(file: InputFile) -> tuple[Grid, list[Row]]:
    """Returns the file as it splits into two columns, and its first rows that fill just those."""
    with suppress(NoHeaderError):
        grid, *ties = best_grids(file, 2)
        if ties:
            problem = "splits as well at either of two separators"
            raise file.error(f"{problem}. {_ADVICE}, and give the key delimiter")
        rows = [(line, cells) for line, cells in enumerate(grid.first_rows, start=1) if any(cells)]
        pairs = [
            (line, [cell.strip() for cell in cells[:2]])
            for line, cells in rows
            if count_filled(cells[:2]) == count_filled(cells) == 2
        ]
        if 2 * sum(not _FIXED_WIDTH.match(cells[0]) for _, cells in pairs) >= max(1, len(rows)):
            return grid, pairs
    raise file.error(f"has neither two columns, nor a header with concept_id and name. {_ADVICE}")


def _shape(id: str) -> str:
    return re.sub(r"\d+", "0", id)


def _is_header(ids: list[str], name: str) -> bool:
    """Asks for two signs that the first id and its name are titles, since a name may be "Title"."""
    is_name_title = bool(_NAME_TITLE.fullmatch(name))
    if _ID_TITLE.fullmatch(ids[0]):
        return is_name_title or 2 * sum(map(is_code, ids[1:])) > len(ids[1:])
    return is_name_title and is_word_above_codes(ids)


class BiosynNames(Source):
    """Reads BioSyn's dictionaries, which have `id||name` on each line.

    No recipe takes this format, since they hold mentions from the task's own splits.
    """

    tables = ("names",)
    file_names = (rf"{NOT_NOTES}.*\.txt",)

    format: Literal["biosyn"] = "biosyn"
    namespace: Name = "biosyn"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for number, line in enumerate(file.lines(), start=1):
            if not line.strip():
                continue
            id, bars, names = line.partition("||")
            if not (bars and id.strip()):
                raise file.line_error(number, "expected id||name")
            rows.tally.records += 1
            for name in names.split("|"):
                rows.add_text("names", id.strip(), name.strip(), SYNONYM)


DICTIONARY_FORMATS: dict[str, type[Source]] = {
    "umls": UmlsNames,
    "biosyn": BiosynNames,
    "two-column": TwoColumns,
}
"""A dictionary may have these formats, and any other of `FORMATS` that gives names."""


def _validate_dictionary(keys: object, info: ValidationInfo) -> Source:
    if isinstance(keys, Source):
        return keys
    keys = {"path": keys} if isinstance(keys, str) else keys
    if not isinstance(keys, dict):
        raise ValueError("give a file's path, or a source's keys with a path in them")
    if "format" not in keys:
        keys = keys | {"format": _detect_format(keys, info.context or Context())}
    format = str(keys["format"])
    kind = DICTIONARY_FORMATS.get(format)
    if kind is None and format in FORMATS:
        kind = FORMATS[format]
    if kind is None or "names" not in kind.tables:
        kinds = FORMATS.loadable() | DICTIONARY_FORMATS
        known = ", ".join(repr(name) for name in kinds if "names" in kinds[name].tables)
        raise key_error("format", f"'{format}' is none of {known}")
    return kind.model_validate(keys, context=info.context)


NameSource = Annotated[Source, PlainValidator(_validate_dictionary), SerializeAsAny()]


class _Argument(Settings):
    dictionary: NameSource


def name_source(dictionary: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    """Returns the source for a dictionary's path, or for its keys."""
    keys = dict(dictionary) if isinstance(dictionary, Mapping) else {"path": dictionary}
    if isinstance(keys.get("path"), os.PathLike):
        keys["path"] = os.fspath(keys["path"])
    if not isinstance(keys.get("path"), str):
        raise InputError("dictionary: give a file's path, or a source's keys with a path in them.")
    return validate(_Argument, {"dictionary": keys}).dictionary


class Names(NamedTuple):
    all: pa.Table
    preferred: pa.Table
    """If a format marks none, all names are here, so that a concept's first name counts."""
    alternative_ids: list[tuple[str, str]]
    """Each pair is a concept's id, and another by which a corpus may know it."""


def read_names(source: Source) -> Names:
    """Reads a dictionary into memory, and logs what was left out of it."""
    result = source.read(names_only=True)
    tables, tally = result.tables, result.tally
    names, xrefs = tables["names"], tables.get("xrefs", SCHEMAS["xrefs"].empty_table())
    if not len(names):
        sentences = [f"{source.path} has no names.", *tally.warnings(), *tally.expected()]
        raise InputError(" ".join(sentences))
    for problem in tally.skipped:
        log.warning(f"Skipped a file. {problem}")
    log.info(" ".join([f"Read {len(names):,} names, as {source.format}.", *tally.expected()]))
    for warning in tally.warnings():
        log.warning(f"{source.public_path}: {warning}")
    others = xrefs.filter(pc.equal(xrefs["kind"], ALTERNATIVE)).to_pydict()
    pairs = list(zip(others["concept_id"], others["other_id"], strict=True))
    return Names(names, tables.get("concepts", names).select(names.column_names), pairs)


def _detect_format(keys: dict[str, Any], context: Context) -> str:
    if not isinstance(keys.get("path"), str) or keys.keys() & _TABLE_KEYS:
        return "table"  # Without a path, any format says that it needs one.
    encoding = known_encoding(str(keys.get("encoding", "utf-8")))
    sha256 = None if keys.get("sha256") is None else as_sha256(keys["sha256"])
    format = _format_of_path(locate(keys["path"], sha256, context.base), encoding)
    if format is None:
        raise ValueError("its name does not tell its format. Give that too")
    return "table" if format == "two-column" and "quoting" in keys else format


def _format_of_path(path: Location, encoding: str) -> str | None:
    by_name = _format_by_name([InputFile(path)], _BY_NAME | _BY_SUFFIX)
    try:
        files = find_files(path, ANY_NAME, encoding)
    except InputError:  # Reading it will say why, if it is ever read.
        return by_name or "table"
    files = [file for file in files if not file.entry or file.is_named(f"{NOT_NOTES}.*")] or files
    if not path.is_file() and _format_by_name([InputFile(path)], _BY_NAME):  # As in CTD_2024/.
        return by_name
    if len(files) == 1:
        return _format_of_file(files[0]) or by_name
    telling = (file for file in files if file.is_named(r"CONCEPT\.\w+|icd10c.*"))
    by_content = filter(None, map(_format_by_content, telling))
    return _format_by_name(files, _RELEASES) or next(by_content, by_name)


def _format_of_file(file: InputFile) -> str | None:
    """Goes by a file's beginning if that is telling, then by its name, and then by its columns."""
    if format := _format_by_content(file) or _format_by_name([file], _BY_NAME):
        return format
    if problem := file.unsupported():
        raise InputError(problem)
    if file.suffix not in (".csv", ".tsv", ".txt", *WORKBOOKS):
        return _format_by_name([file], _BY_SUFFIX)
    if file.suffix not in WORKBOOKS and "||" in next(filter(str.strip, file.lines()), ""):
        return "biosyn"
    with suppress(NoHeaderError):
        find_header(file, COLUMNS)
        return "table"
    return "two-column"


def _format_by_content(file: InputFile) -> str | None:
    start = file.beginning()
    return next((_BY_CONTENT[mark] for mark in _BY_CONTENT if re.match(mark, start)), None)


def _format_by_name(files: list[InputFile], patterns: dict[str, str]) -> str | None:
    fitting = (format for format in patterns for file in files if file.is_named(patterns[format]))
    return next(fitting, None)
