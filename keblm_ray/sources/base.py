"""Defines `Source`, the base class of every input format."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import ClassVar, Self, final
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.config.settings import Name, PathOrUri, Sha256, Versioned
from keblm_ray.errors import InputError, without_secrets
from keblm_ray.sources.reading.files import InputFile, find_files
from keblm_ray.sources.reading.locating import locate
from keblm_ray.sources.reading.records import Encoding
from keblm_ray.sources.reading.sheets import ROUNDED_ID, ROUNDED_ID_ADVICE
from keblm_ray.sources.tables import ID_COLUMNS, RAW, RawRows, Sink, Tables, Tally, settle_rows
from keblm_ray.store import Location
from keblm_ray.store.addresses import is_address
from keblm_ray.store.downloads import copy_kept
from keblm_ray.store.location import KEPT_FILE
from keblm_ray.store.transfers import is_store_fault

Input = tuple[InputFile, ...]
"""One task parses this: a file, its parts if it was split, or files that depend on each other."""


@dataclass(frozen=True)
class ReadResult:
    """Holds the tables of a source, or of some of its ids, and the counts from reading them."""

    tables: Tables
    tally: Tally


class Source(Versioned):
    """Describes one entry under a recipe's `sources`: the keys of a format and its reader.

    A format sets `tables` and `file_names`, gives `format` and `namespace` their defaults, and
    writes `parse`. Any further field is a recipe key. `chebi20.py` is a short example. It may
    also override the methods from `files` to `settle`, and the package calls the rest.

    Reading has two steps. `parse` streams one input into raw rows, knowing no other input. `settle`
    then makes the tables from all inputs' rows, and can do so for any subset of the ids.
    """

    tables: ClassVar[tuple[str, ...]]
    """The format can fill these tables of `SCHEMAS`. Names and types make `concepts`."""
    file_names: ClassVar[tuple[str, ...]]
    """Regular expressions choose a folder's files by name, without any `.gz`. The first to fit
    any file decides."""
    terms: ClassVar[str | None] = None
    """A format in which only one data set is published states its licence terms here."""
    is_clinical: ClassVar[bool] = False
    """If true, its documents are known to be about patients, and so are shown only on request."""
    allows_empty_files: ClassVar[bool] = False
    """Unless this is true, an empty file is taken for a failed download, and refused."""
    raw: ClassVar[dict[str, pa.Schema]] = RAW
    """`parse` gives rows of these schemas. A format that changes them overrides `settle`."""

    format: str
    """The format says how the files are read."""
    path: PathOrUri
    """A file, a folder, a zip archive or a glob, local or as any URI that pyarrow opens. A file or
    an archive may also be an `http://` or `https://` address, and is then downloaded once."""
    sha256: Sha256 | None = None
    """The checksum that the file or the archive must have. With it, an address is not asked again
    once the file is in the cache."""
    namespace: Name
    """Sources with the same namespace share their ids. If several name a concept, the one with the
    most concepts gives its preferred name and its types."""
    encoding: Encoding = "utf-8"
    """The encoding of text files, such as `cp1252` or `utf-16`. XML, workbooks and Parquet state
    theirs."""
    skip_bad_files: bool = False
    """Skip a file that is malformed or cut short, with a warning, where it would be an error. The
    file is tried again once it is replaced or touched."""
    licence: str | None = None
    """The source's terms, in your words, for the model card. By default they are those of the data
    set that the format belongs to, or the licence in an ontology's header."""

    @abstractmethod
    def parse(self, input: Input, rows: RawRows) -> None:
        """Adds the input's rows to `rows`, or raises the `line_error` of one of its files.

        The rows may depend only on the files' content and the keys, since they are stored under a
        hash of those. Raise `version` when a correction changes them.
        """

    def files(self) -> list[InputFile]:
        return find_files(self.location, self.file_names, self.encoding)

    def inputs(self) -> list[Input]:
        """Groups the files that must be parsed together. By default each is parsed alone."""
        return [(file,) for file in self.files()]

    def locations(self) -> Iterator[Location]:
        """Yields the place of each file that is read."""
        for input in self.inputs():
            yield from (file.location for file in input)

    def check(self) -> None:
        """Raises an `InputError` if the keys do not fit the files, taken together."""

    @property
    def provides(self) -> tuple[str, ...]:
        """Returns those of `tables` that these files fill."""
        return self.tables

    @property
    def needs_names(self) -> bool:
        """Says whether it mentions concepts that another source of its namespace has to name."""
        return False

    def stated_terms(self) -> str | None:
        """Returns the licence terms for the model card."""
        return self.licence or self.terms

    def settle(self, raw: Tables, tally: Tally) -> Tables:
        """Makes the tables from all raw rows of some ids: drops repeats, and picks names."""
        return settle_rows(raw, tally)

    @classmethod
    def content_keys(cls) -> set[str]:
        """Returns the keys that decide what a file gives, wherever it lies."""
        return set(cls.model_fields) - {"path", "sha256", "namespace", "skip_bad_files", "licence"}

    @property
    def location(self) -> Location:
        """Returns where `path` is read. An address is downloaded first."""
        return locate(self.path, self.sha256)

    def for_workers(self, shared: Location | None = None) -> Self:
        """Returns the source as Ray's workers read it, which neither download nor check it.

        They read the cache, or a copy that is made below `shared` if they may not see that.
        """
        if not (self.sha256 or KEPT_FILE.search(self.location.path)):
            return self
        location = copy_kept(self.location, shared) if shared else self.location
        return self.model_copy(update={"path": location.uri, "sha256": None})

    @property
    def public_path(self) -> str:
        """Returns the last part of `path`, without a URI's credentials."""
        path = unquote(without_secrets(self.path)) if is_address(self.path) else self.path
        return PurePosixPath(re.sub(r"\w+://([^/]*@)?([^?]*).*", r"\2", path)).name

    @property
    def gives_names(self) -> bool:
        return "concepts" in self.provides and not self.needs_names

    @final
    def stream(
        self,
        input: Input,
        sink: Sink,
        names_only: bool = False,
        piece: Callable[[RawRows], None] | None = None,
    ) -> Tally:
        """Parses the input, or one piece of it, into `sink`.

        If the tally says that the input is skipped, discard what the sink got.
        """

        def checked_sink(name: str, table: pa.Table) -> None:
            for column in set(ID_COLUMNS).intersection(table.column_names):
                ids = table[column].filter(pc.match_substring(table[column], "+"))
                if rounded := ids.filter(pc.match_substring_regex(ids, ROUNDED_ID)):
                    problem = f"has ids that a spreadsheet has rounded, such as {rounded[0]}"
                    raise input[0].error(f"{problem}. {ROUNDED_ID_ADVICE}")
            sink(name, table)

        rows = RawRows(self.raw, checked_sink, names_only)
        try:
            (piece or partial(self.parse, input))(rows)
            rows.flush()
            is_suspect = not rows.tally.records and not self.allows_empty_files
            if is_suspect and (problem := input[0].diagnose()):
                raise InputError(problem)
        except InputError as error:
            if is_store_fault(error.__context__):  # The file may be sound.
                raise OSError(str(error)) from None
            if not self.skip_bad_files:
                raise
            return Tally(skipped=[str(error)])
        return rows.tally

    @final
    def settle_batches(self, batches: Iterable[tuple[str, pa.Table]], tally: Tally) -> ReadResult:
        """Settles batches of raw rows, each with the name of its table."""
        parts = {name: [schema.empty_table()] for name, schema in self.raw.items()}
        for name, batch in batches:
            parts[name].append(batch)
        tables = self.settle({name: pa.concat_tables(parts[name]) for name in parts}, tally)
        return ReadResult({name: tables[name] for name in self.tables}, tally)

    @final
    def read(self, names_only: bool = False) -> ReadResult:
        """Reads the whole source into memory, in this process."""
        self.check()
        batches, tally = list[tuple[str, pa.Table]](), Tally()
        for input in self.inputs():
            before = len(batches)
            parsed = self.stream(input, lambda *batch: batches.append(batch), names_only)
            tally += parsed
            if parsed.skipped:
                del batches[before:]
        return self.settle_batches(batches, tally)
