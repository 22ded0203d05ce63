"""Finds the files of texts at a path. Each is read once, or named, or the path is refused."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa

from keblm_ray.errors import InputError
from keblm_ray.inference.texts import Document, Row, TextReader
from keblm_ray.sources.pubmed import Pubmed
from keblm_ray.sources.reading.files import (
    InputFile,
    all_files,
    each_once,
    glob_root,
    refuse_dangling,
)
from keblm_ray.sources.reading.notes import is_one_note
from keblm_ray.sources.reading.objects import ParquetTable
from keblm_ray.sources.reading.records import TABLE_SUFFIXES
from keblm_ray.sources.tables import Tally
from keblm_ray.store import Location, thread_map

log = logging.getLogger(__name__)

PLAIN_SUFFIXES = (".txt", ".text", ".md", ".note", ".pubtator", "")
NOT_TEXTS = (
    r"(readme|licen[cs]e)(\.(txt|md))?|.*\.(md5|sha256|ann|conf)|.*_stats\.html"
    r"|(md5|sha\d+)sums?(\.txt)?"
    r"|thumbs\.db|desktop\.ini|_success|_(common_)?metadata|.*\.npy|.*\.rows\.jsonl"
)
"""Downloads, brat, Windows, Spark and `embed` leave these beside the texts."""
CORPUS_RECORD = "_corpus.json"
OUR_OUTPUT = {b"keblm": b"answers"}
"""`embed` marks its Parquet file with this metadata, since that has a column of texts too."""
_NARROW = "Move it, or choose the files with a glob such as 'notes/**/*.txt'"


@dataclass(frozen=True)
class TextFiles:
    files: dict[str, InputFile]
    """Holds the files by their paths from the folder that was given."""
    is_folder: bool
    """A glob, and an archive of several files, count as a folder."""

    @classmethod
    def find(cls, path: Location, out: Location | None = None) -> Self:
        """Finds the files, without any that belong to the output `out`."""
        if path.is_local and path.exists() and not (path.is_file() or Path(path.path).is_dir()):
            raise InputError(f"{path} is not a file or a folder. Texts are read more than once.")
        found = all_files(path)
        is_folder = len(found) != 1 or not path.is_file()
        root = glob_root(path)
        if is_folder:
            found = _select([file for file in found if not _is_within(file, out)], path, root)
        elif problem := found[0].unsupported():
            raise InputError(problem)
        # Stored corpora know the files of an archive by names that start with the archive's.
        root = path.parent if path.is_file() else root
        files = {str(file).removeprefix(f"{root}/"): file for file in sorted(found, key=str)}
        return cls(files, is_folder)

    @property
    def locations(self) -> list[Location]:
        return list(dict.fromkeys(file.location for file in self.files.values()))

    @property
    def is_pubmed(self) -> bool:
        return next(iter(self.files.values())).suffix == ".xml"

    @property
    def pubmed_files(self) -> list[InputFile]:
        """Returns the files in the order in which they replace and delete citations."""
        return sorted(self.files.values(), key=lambda file: (file.name, str(file)))

    def reader(self, asked: TextReader) -> TextReader:
        """Settles whether a document is a line or a file, where the user has not said."""
        if self.is_pubmed and (any(asked.columns) or asked.are_pairs):
            raise InputError("PubMed has no columns and no pairs, only abstracts.")
        return asked if asked.document else asked.with_document(self._usual_document(asked))

    def checked_rows(self, asked: TextReader) -> "CheckedRows":
        """Reads all files once in this process, so that a fault shows before any work is done."""
        reader = self.reader(asked)
        if self.is_pubmed:
            read = partial(_abstract_rows, self._abstracts())
        else:
            read = partial(self._rows, reader)
        return CheckedRows(read, sum(1 for _ in read()))

    def _rows(self, reader: TextReader) -> Iterator[Row]:
        for name, file in self.files.items():
            rows = reader.rows(file, name)
            yield from (row._replace(file=name) for row in rows) if self.is_folder else rows

    def _usual_document(self, reader: TextReader) -> Document:
        plain = [file for file in self.files.values() if not reader.is_table(file)]
        if self.is_pubmed or reader.are_pairs or not plain:
            return "line"
        if self.is_folder:
            log.info("Each file of plain text is one document. With --document line, each line is.")
            return "file"
        if is_one_note(plain[0]):
            log.info(
                f"{plain[0]} is read as one document, since it is laid out as a note is. "
                "With --document line, each line is one."
            )
            return "file"
        if reader.splits_at_lines(plain[0]):
            log.info(f"Each line of {plain[0]} is one text. With --document file, all of it is.")
        return "line"

    def _abstracts(self) -> pa.Table:
        source, batches, tally = Pubmed(path=str(self.pubmed_files[0])), [], Tally()
        for file in self.pubmed_files:
            tally += source.stream((file,), lambda *batch: batches.append(batch))
        result = source.settle_batches(batches, tally)
        log.info(" ".join([f"Read {tally.records:,} citations.", *result.tally.expected()]))
        return result.tables["documents"]


@dataclass(frozen=True)
class CheckedRows:
    """Yields the rows of sound files, as often as it is iterated."""

    read: Callable[[], Iterator[Row]]
    count: int

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def _abstract_rows(documents: pa.Table) -> Iterator[Row]:
    for batch in documents.to_batches(4096):
        yield from (Row(None, [row["text"]], row["doc_id"]) for row in batch.to_pylist())


def _select(found: list[InputFile], path: Location, root: Location) -> list[InputFile]:
    is_ours = _are_earlier_answers(found, root)
    _pass_over([file for file in found if file in is_ours], "as earlier answers")
    found = [file for file in found if file not in is_ours]
    _pass_over([file for file in found if file.is_named(NOT_TEXTS)], "as holding no texts")
    files = [file for file in found if not file.is_named(NOT_TEXTS)]
    if not files:
        raise InputError(f"{path} has no files of texts.")
    refuse_dangling(files)
    files = each_once(files)
    for file in files:
        is_named_by_glob = (
            path != root and path.name.endswith(file.suffix) and file.suffix != ".zip"
        )
        is_known = file.suffix in (*PLAIN_SUFFIXES, *TABLE_SUFFIXES, ".xml") or is_named_by_glob
        if problem := file.unsupported():
            raise InputError(f"{problem} {_NARROW}.")
        if not is_known:
            raise InputError(f"{file} is not named as a text or a table is. {_NARROW}.")
    xml = [file for file in files if file.suffix == ".xml"]
    if xml and (other := next((file for file in files if file.suffix != ".xml"), None)):
        odd = xml[0] if 2 * len(xml) <= len(files) else other
        raise InputError(
            f"XML is read as PubMed's, and alone. {odd} is of another kind. {_NARROW}."
        )
    _refuse_copies(files)
    return files


def _are_earlier_answers(found: list[InputFile], root: Location) -> set[InputFile]:
    """Finds what we wrote among the files. Answers that are asked for by their folder are input."""
    outputs = {file.folder for file in found if file.name == CORPUS_RECORD}
    starts = tuple(f"{folder}/_" if folder == str(root) else f"{folder}/" for folder in outputs)
    ours = {file for file in found if str(file).startswith(starts)}
    tables = [file for file in found if file.suffix == ".parquet" and file not in ours]
    marked = zip(tables, thread_map(_is_our_table, tables), strict=True)
    return ours | {file for file, is_ours in marked if is_ours}


def _is_our_table(file: InputFile) -> bool:
    try:
        return OUR_OUTPUT.items() <= ParquetTable(file).metadata.items()
    except InputError:  # Reading it will say why.
        return False


def _refuse_copies(files: list[InputFile]) -> None:
    """Refuses a file beside its packed form, and a table beside its export."""
    seen: dict[tuple[str, str], InputFile] = {}
    for file in files:
        name = f"{file.stem}.csv" if file.suffix in TABLE_SUFFIXES else file.plain_name
        if (first := seen.setdefault((file.folder, name), file)) is not file:
            raise InputError(f"{file} seems to be another form of {first.name}. {_NARROW}.")


def _pass_over(files: Sequence[InputFile], reason: str) -> None:
    if files:
        more = f" and {len(files) - 1:,} more" if files[1:] else ""
        log.info(f"Passed over {files[0]}{more}, {reason}.")


def _is_within(file: InputFile, out: Location | None) -> bool:
    return out is not None and f"{file}/".startswith(f"{out}/")
