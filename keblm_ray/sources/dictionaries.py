"""What may serve as a dictionary, and which format a bare path has."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Union

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, ValidationInfo

from keblm_ray.config.parsing import validate
from keblm_ray.config.settings import Context, Settings
from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.finding import ANY_NAME, find_files
from keblm_ray.reading.headers import NoHeader, by_header
from keblm_ray.reading.keys import known_encoding
from keblm_ray.reading.records import TABLES
from keblm_ray.reading.workbooks import WORKBOOKS
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Source
from keblm_ray.sources.biosyn import BiosynNames
from keblm_ray.sources.tables import ALTERNATIVE, SCHEMAS
from keblm_ray.sources.two_columns import TwoColumns
from keblm_ray.sources.umls_names import UmlsNames
from keblm_ray.store import Location

log = logging.getLogger(__name__)

KINDS = {name: kind for name, kind in FORMATS.items() if "names" in kind.tables}
KINDS |= {"umls": UmlsNames, "biosyn": BiosynNames, "two-column": TwoColumns}
RELEASES = {
    "umls": r"META|MRCONSO.*|RXNCONSO\.RRF",
    "snomed": r"x?sct2_Description_.*",
    "omop": r"CONCEPT\.parquet",
}
"""The name of a file that tells the format of the folder or the archive that it is in."""
BY_FILE_NAME = {"obo": r".*\.(obo|owl|rdf)", "ctd": r"CTD_.*", "hpoa": r".*\.hpoa"} | RELEASES
BY_ENDING = {"biosyn": r".*\.txt", "table": f".*({'|'.join(map(re.escape, TABLES))})"}
"""For a glob, and for a file that has no first line to look at."""
_NOTES = r"(readme|licen[cs]e).*"
_ONLY_OF_TABLES = {"columns", "split", "where", "unless", "header", "delimiter", "sheet", "root"}


def _with_format(spec: object, info: ValidationInfo) -> object:
    """A bare path is a source, and a source without a format has that of its files."""
    spec = {"path": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict) or "format" in spec or not isinstance(spec.get("path"), str):
        return spec
    if spec.keys() & _ONLY_OF_TABLES:
        return spec | {"format": "table"}
    place = Location.of(spec["path"], (info.context or Context()).base)
    format = _format_at(place, known_encoding(str(spec.get("encoding", "utf-8"))))
    if format == "two-column" and "quoting" in spec:
        format = "table"
    if format is None:
        raise ValueError("its name does not tell its format. Give that too")
    return spec | {"format": format}


def _format_at(place: Location, encoding: str) -> str | None:
    by_name = _by_name([InputFile(place)], BY_FILE_NAME | BY_ENDING)
    try:
        files = find_files(place, ANY_NAME, encoding)
    except InputError:  # Reading it will say why, if it is ever read.
        return by_name or "table"
    files = [file for file in files if not (file.entry and file.is_named(_NOTES))] or files
    if not place.is_file() and _by_name([InputFile(place)]):  # A folder such as CTD_2024.
        return by_name
    if len(files) == 1:
        return _of_file(files[0]) or by_name
    telling = (_by_content(file) for file in files if file.is_named(r"CONCEPT\.\w+|icd10c.*"))
    return _by_name(files, RELEASES) or next(filter(None, telling), by_name)


def _by_content(file: InputFile) -> str | None:
    kind = file.kind()
    return kind.read_as[0] if kind and kind.is_format and kind.read_as[0] in KINDS else None


def _of_file(file: InputFile) -> str | None:
    """By its beginning if that is telling, then by its name, and then by its columns."""
    if format := _by_content(file):
        return format
    if problem := file.mistaken():
        raise InputError(problem)
    if format := _by_name([file]):
        return format
    if file.suffix not in (".csv", ".tsv", ".txt", *WORKBOOKS):
        return _by_name([file], BY_ENDING)
    if file.suffix not in WORKBOOKS and "||" in next(filter(str.strip, file.lines()), ""):
        return "biosyn"
    with suppress(NoHeader):
        by_header(file, ["concept_id", "name"])
        return "table"
    return "two-column"


def _by_name(files: list[InputFile], names: dict[str, str] = BY_FILE_NAME) -> str | None:
    fitting = (format for format, name in names.items() for file in files if file.is_named(name))
    return next(fitting, None)


if TYPE_CHECKING:
    NameSource = Source
else:
    NameSource = Annotated[
        Union[*KINDS.values()], Field(discriminator="format"), BeforeValidator(_with_format)
    ]


class _Argument(Settings):
    dictionary: NameSource


def name_source(dictionary: str | os.PathLike[str] | Mapping[str, Any]) -> Source:
    """From a path, or from a source's keys."""
    keys = dict(dictionary) if isinstance(dictionary, Mapping) else {"path": dictionary}
    if isinstance(keys.get("path"), os.PathLike):
        keys["path"] = os.fspath(keys["path"])
    if not isinstance(keys.get("path"), str):
        raise InputError("dictionary: give a file's path, or a source's keys with a path in them.")
    return validate(_Argument, {"dictionary": keys}).dictionary


class Names(NamedTuple):
    all: pa.Table
    preferred: pa.Table
    """Where a format marks none, all of them: a concept's first name then counts."""
    alternative_ids: list[tuple[str, str]]
    """A concept's id, and another by which a corpus may know it."""


def read_names(source: Source) -> Names:
    reading = source.read(names_only=True)
    tables, tally = reading.tables, reading.tally
    names, xrefs = tables["names"], tables.get("xrefs", SCHEMAS["xrefs"].empty_table())
    if not len(names):
        raise InputError(
            " ".join([f"{source.path} has no names.", *tally.warnings(), *tally.expected()])
        )
    for problem in tally.skipped:
        log.warning(f"Skipped a file. {problem}")
    log.info(" ".join([f"Read {len(names):,} names, as {source.format}.", *tally.expected()]))
    for warning in tally.warnings():
        log.warning(f"{source.public_path}: {warning}")
    others = xrefs.filter(pc.equal(xrefs["kind"], ALTERNATIVE)).to_pydict()
    pairs = list(zip(others["concept_id"], others["other_id"], strict=True))
    return Names(names, tables.get("concepts", names).select(names.column_names), pairs)
