"""What may serve as a dictionary, and which format a bare path has."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

import pyarrow as pa
from pydantic import BeforeValidator, Field, ValidationInfo

from keblm_ray.config.parsing import validate
from keblm_ray.config.settings import Context, Settings
from keblm_ray.errors import InputError
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.biosyn import BiosynNames
from keblm_ray.sources.delimited import NoHeader, Sheet
from keblm_ray.sources.files import read_lines, suffix_of
from keblm_ray.sources.records import TABLES
from keblm_ray.sources.rrf import read_rrf
from keblm_ray.sources.tables import RawRows
from keblm_ray.sources.two_columns import TwoColumns
from keblm_ray.sources.umls import COLUMNS, Umls
from keblm_ray.store import Location

log = logging.getLogger(__name__)

BY_FILE_NAME = {
    "umls": r"META|MRCONSO.*",
    "ctd": r"CTD_.*",
    "obo": r".*\.obo",
    "hpoa": r".*\.hpoa",
    "biosyn": r".*\.txt",
    "table": f".*({'|'.join(map(re.escape, TABLES))})",
}


class UmlsNames(Umls):
    """MRCONSO alone."""

    ids: Literal["cui", "code"] = "cui"
    """`code` is each vocabulary's own id, such as SNOMED CT's."""

    def inputs(self) -> list[Input]:
        return [parts for parts in super().inputs() if parts[0].name.upper().startswith("MRCONSO")]

    def parse(self, input: Input, rows: RawRows) -> None:
        columns = COLUMNS["MRCONSO"].split()
        if self.ids == "code":
            columns = [{"CUI": "cui", "code": "CUI"}.get(each, each) for each in columns]
        for block in read_rrf(input, columns, [each for each in columns if each.isupper()]):
            self._add_names(block, rows)


def _with_format(spec: object, info: ValidationInfo) -> object:
    """A bare path is a source, and a source without a format has that of its file."""
    spec = {"path": spec} if isinstance(spec, str) else spec
    if not isinstance(spec, dict) or "format" in spec or not isinstance(spec.get("path"), str):
        return spec
    file = Location.of(spec["path"], (info.context or Context()).base)
    if "columns" in spec:
        return spec | {"format": "table"}
    for format, pattern in BY_FILE_NAME.items():
        if re.fullmatch(rf"(?:{pattern})(\.gz|\.bz2|\.zst)?", file.name, re.IGNORECASE):
            is_plain = format != "ctd" and suffix_of(file) in (".csv", ".tsv", ".txt")
            return spec | {"format": _of_plain(file) if is_plain and file.is_file() else format}
    raise ValueError("its name does not tell its format. Give that too")


def _of_plain(file: Location) -> str:
    if "||" in next(filter(str.strip, read_lines(file)), ""):
        return "biosyn"
    with suppress(NoHeader):
        Sheet.with_columns(file, ["concept_id", "name"])
        return "table"
    return "two-column"


if TYPE_CHECKING:
    NameSource = Source
else:
    _KINDS = {name: kind for name, kind in FORMATS.items() if "names" in kind.tables}
    _KINDS |= {"umls": UmlsNames, "biosyn": BiosynNames, "two-column": TwoColumns}
    NameSource = Annotated[
        Union[*_KINDS.values()], Field(discriminator="format"), BeforeValidator(_with_format)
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


def read_names(source: Source) -> tuple[pa.Table, pa.Table]:
    """All names, and the preferred ones. Where a format marks none, a concept's first name is."""
    reading = source.read()
    names = reading.tables["names"]
    if not len(names):
        raise InputError(f"{source.path} has no names.")
    for problem in reading.tally.skipped:
        log.warning(f"Skipped a file. {problem}")
    dropped = (f" Dropped {n:,}: {why}." for why, n in reading.tally.dropped.most_common())
    log.info(f"Read {len(names):,} names, as {source.format}.{''.join(dropped)}")
    return names, reading.tables.get("concepts", names).select(names.column_names)
