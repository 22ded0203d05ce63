"""What every input format provides."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import ClassVar

import pyarrow as pa
from pydantic import JsonValue

from keblm_ray.config.settings import Name, PathOrUri, Versioned
from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.finding import find_files
from keblm_ray.reading.keys import Encoding
from keblm_ray.sources.damaged_ids import refuse_rounded_ids
from keblm_ray.sources.tables import RAW, RawRows, Sink, Tables, settle
from keblm_ray.sources.tally import Tally
from keblm_ray.store.retrying import is_store_fault

Input = tuple[InputFile, ...]
"""What one task parses: a file, its parts if it was split, or files that depend on each other."""


@dataclass(frozen=True)
class Reading:
    tables: Tables
    tally: Tally


class Source(Versioned):
    """One entry under a recipe's `sources`: a format's settings, and its reader.

    Reading has two steps. `parse` streams one input into raw rows, knowing no other input. `settle`
    then makes the tables from all inputs' rows, and can do so for any subset of the ids.
    """

    tables: ClassVar[tuple[str, ...]]
    """The tables that this format can fill."""
    file_names: ClassVar[tuple[str, ...]]
    """Patterns for the files to take from a folder, without any `.gz`. The first to fit counts."""
    terms: ClassVar[str | None] = None
    """Of the one data set that is published in this format."""
    is_clinical: ClassVar[bool] = False
    """Whether its documents are known to be about patients, and so are shown only on request."""
    raw: ClassVar[dict[str, pa.Schema]] = RAW
    value_before_added: ClassVar[dict[str, JsonValue]] = {"encoding": "utf-8"}

    format: str
    """How its files are read."""
    path: PathOrUri
    """A file, a folder, a zip archive or a glob, local or as any URI that pyarrow opens."""
    namespace: Name
    """Sources with the same namespace share their ids. If several name a concept, the one with the
    most concepts gives its preferred name and its types."""
    encoding: Encoding = "utf-8"
    """Of its text files, such as `cp1252` or `utf-16`. XML, workbooks and Parquet state theirs."""
    skip_bad_files: bool = False
    """Skip a file that is malformed or cut short, with a warning, where it would be an error. The
    file is tried again once it is replaced or touched."""
    licence: str | None = None
    """Its terms, in your words, for the model card. By default, those of the data set that the
    format belongs to, or the licence in an ontology's header."""

    @classmethod
    def content_keys(cls) -> set[str]:
        """The settings that decide what a file gives, wherever it lies."""
        return set(cls.model_fields) - {"path", "namespace", "skip_bad_files", "licence"}

    @property
    def public_path(self) -> str:
        """Its last part, without a URI's credentials."""
        return PurePosixPath(re.sub(r"\w+://([^/]*@)?([^?]*).*", r"\2", self.path)).name

    def stated_terms(self) -> str | None:
        """Its licence terms, for the model card."""
        return self.licence or self.terms

    @property
    def provides(self) -> tuple[str, ...]:
        """The tables that these files fill."""
        return self.tables

    @property
    def needs_names(self) -> bool:
        """Whether it mentions concepts that another source of its namespace has to name."""
        return False

    @property
    def gives_names(self) -> bool:
        return "concepts" in self.provides and not self.needs_names

    def check(self) -> None:
        """Raises an `InputError` if the settings do not fit the files, taken together."""

    def files(self) -> list[InputFile]:
        return find_files(self.path, self.file_names, self.encoding, self.format)

    def inputs(self) -> list[Input]:
        return [(file,) for file in self.files()]

    def inputs_of_version(self, version: int) -> list[Input]:
        """For a run that keeps that version, where a later one takes more of a folder's files."""
        return self.inputs()

    @abstractmethod
    def parse(self, input: Input, rows: RawRows) -> None:
        """Give `rows` what the input holds, or raise an `InputError` that names the line."""

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        return settle(raw, tally)

    def stream(self, input: Input, sink: Sink, names_only: bool = False) -> Tally:
        """Parse into `sink`. If the tally says that the input is skipped, discard what it got."""

        def checked(name: str, table: pa.Table) -> None:
            refuse_rounded_ids(input[0], table)
            sink(name, table)

        rows = RawRows(self.raw, checked, names_only)
        try:
            self.parse(input, rows)
            rows.flush()
        except InputError as error:
            if is_store_fault(error.__context__):  # The file may be sound.
                raise OSError(str(error)) from None
            if not self.skip_bad_files:
                raise
            return Tally(skipped=[str(error)])
        return rows.tally

    def read(self, names_only: bool = False) -> Reading:
        """The whole source in memory, as a single partition."""
        self.check()
        tally = Tally()
        batches = [(name, schema.empty_table()) for name, schema in self.raw.items()]
        for input in self.inputs():
            before = len(batches)
            own = self.stream(input, lambda *batch: batches.append(batch), names_only)
            tally += own
            if own.skipped:
                del batches[before:]
        raw = {name: pa.concat_tables(t for of, t in batches if of == name) for name in self.raw}
        tables = self.settle(raw, tally)
        return Reading({name: tables[name] for name in self.tables}, tally)
