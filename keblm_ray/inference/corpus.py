"""Finds the files of a `--corpus`, and keeps the folder of its predictions.

The files are read side by side, in groups, and each group is cut into parts of one batch. A part's
predictions are one file, whose name depends only on its position. So whatever is killed, and
however often a part is predicted, each row is there once. Readers of Parquet pass over the
folder's other entries, since their names start with _.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import pyarrow as pa
from pydantic import Field

from keblm_ray.errors import DamageError, InputError
from keblm_ray.inference.texts import Columns, in_batches, read_rows
from keblm_ray.sources.reading.files import InputFile, all_files, glob_root, open_archive
from keblm_ray.store import Location, Record, in_folder, thread_map

log = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".pubtator", ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
KINDS = ((".xml",), TEXT_SUFFIXES, (".xlsx", ".xlsm", ".json"))
"""A folder's files are those of the first kind that it has. The last kind is often metadata."""
NOT_DATA = r"(readme|licen[cs]e)(\.(txt|md))?|.*\.md5"
BYTES_IN_A_GROUP = 4 << 20
"""Small files are read together, up to about this size."""
PART = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "id": pa.string(), "texts": pa.list_(pa.string())}
)

FileGroup = dict[str | None, InputFile]
"""Holds files by their paths in the corpus. Our own tables of PubMed's abstracts have none."""


class CorpusRecord(Record):
    job: str
    """Identifies the command, with its models and dictionaries."""
    files: dict[str, str] = Field({})
    """Holds each file's signature, by its path in the corpus."""
    groups: list[list[str]] = Field([])
    """Lists the files of each group. New files go into new groups, so the others stay valid."""

    def first_groups(self, count: int) -> "CorpusRecord":
        dropped = set(chain(*self.groups[count:])) if count else set(self.files)
        files = {name: signature for name, signature in self.files.items() if name not in dropped}
        return CorpusRecord(job=self.job, files=files, groups=self.groups[:count])


class GroupRecord(Record):
    rows: list[int]
    """Counts the rows in each part of a group that has been read."""


@dataclass(frozen=True, order=True)
class CorpusPart:
    group: int
    number: int

    @property
    def name(self) -> str:
        return f"part-{self.group:06}-{self.number:06}.parquet"


class WorkLeft(NamedTuple):
    unread: list[int]
    """These groups have to be read before their parts can be predicted."""
    parts: dict[CorpusPart, int]
    """Counts the rows of each part that has no predictions yet."""
    rows: int
    """Counts the rows of all groups that have been read."""


@dataclass(frozen=True)
class Corpus:
    files: dict[str, InputFile]
    """Holds the files by their paths from the folder that was given."""
    signatures: dict[str, str]
    is_pubmed: bool

    @classmethod
    def find(cls, path: Location, out: Location) -> Self:
        try:
            found = [file for file in all_files(path) if not str(file).startswith(f"{out}/")]
            found = found if [str(path)] == list(map(str, found)) else _of_one_kind(found, path)
        except (InputError, OSError) as error:
            raise InputError(f"--corpus: {error}") from None
        root = path.parent if path.is_file() else glob_root(path)
        files = {str(file).removeprefix(f"{root}/"): file for file in sorted(found, key=str)}
        signatures = dict(zip(files, thread_map(InputFile.signature, files.values()), strict=True))
        return cls(files, signatures, is_pubmed=found[0].suffix == ".xml")

    def difference_from(self, earlier: CorpusRecord) -> str | None:
        """Describes a change that would make the earlier predictions wrong, if there is one."""
        for name, signature in earlier.files.items():
            if self.signatures.get(name) != signature:
                return f"{name} has changed or gone"
        if self.is_pubmed and earlier.files and (new := self._new_files(earlier)):
            return f"{new[0]} is new, and may replace or delete citations"
        return None

    def new_groups(self, earlier: CorpusRecord) -> Iterator[list[str]]:
        """Groups the new files. PubMed's groups are known only once it has been read."""
        names = [] if self.is_pubmed else self._new_files(earlier)
        group, total = [], 0
        for name, size in zip(names, thread_map(self._size, names), strict=True):
            group.append(name)
            total += size
            if total >= BYTES_IN_A_GROUP:
                yield group
                group, total = [], 0
        if group:
            yield group

    def _new_files(self, earlier: CorpusRecord) -> list[str]:
        return [name for name in self.files if name not in earlier.files]

    def _size(self, name: str) -> int:
        file = self.files[name]
        if file.entry:
            return open_archive(file.location).getinfo(file.entry).compress_size
        return file.location.stamp()[0]


@dataclass(frozen=True)
class PredictionFolder:
    folder: Location

    record = in_folder("_corpus.json")
    log = in_folder("_corpus.log")
    state = in_folder("_state")
    texts = in_folder("_texts")
    """Holds a copy of the corpus in parts, for as long as some have no predictions."""
    attempts = in_folder("_texts/attempts")
    """Holds an empty file for each time that a worker of the present command began a part."""

    def resume(self, corpus: Corpus, jobs: Sequence[str]) -> CorpusRecord:
        """Adds new files to the record. `jobs` are the command's equivalent fingerprints.

        What has no predictions yet may change, as when a user mends a file or a column's name.
        """
        earlier = valid = CorpusRecord.read(self.record)
        if earlier.job not in jobs or corpus.difference_from(earlier):
            valid = earlier.first_groups(self._groups_begun())
            difference = corpus.difference_from(valid)
            if valid.groups and earlier.job not in jobs:
                difference = "the command, a model or a dictionary is another"
            if difference:
                raise InputError(
                    f"--out: {self.folder} has earlier answers, and {difference}. "
                    "Choose a new folder."
                )
            self.texts.delete()  # Other files may now take the later groups' numbers.
            dropped = range(len(valid.groups), len(earlier.groups))
            thread_map(Location.delete, list(map(self._group_record, dropped)))
        groups = [*valid.groups, *corpus.new_groups(valid)]
        record = CorpusRecord(job=jobs[0], files=corpus.signatures, groups=groups)
        record.write(self.record)
        return record

    def read_group(self, group: int, files: FileGroup, columns: Columns, are_pairs: bool) -> None:
        """Stores a group's texts in parts, and then their record."""
        rows = (
            {"file": name, "line": row.line if name else None, "id": row.id, "texts": row.texts}
            for name, file in files.items()
            for row in read_rows(file, columns, are_pairs)
        )
        counts: list[int] = []
        for batch in in_batches(rows, size=lambda row: sum(map(len, row["texts"]))):
            part = CorpusPart(group, len(counts))
            (self.texts / part.name).write_table(pa.Table.from_pylist(batch, PART))
            counts.append(len(batch))
        GroupRecord(rows=counts).write(self._group_record(group))

    def texts_of(self, part: CorpusPart) -> pa.Table:
        try:
            return (self.texts / part.name).read_table()
        except DamageError:
            raise DamageError(self.texts / part.name, "Delete it, and run this again.") from None

    def note_attempt(self, part: CorpusPart) -> int:
        """Notes that a worker begins the part, and returns how many did so before."""
        folder = self.attempts / f"{part.group}-{part.number}"
        earlier = len(folder.files())
        (folder / str(earlier)).write_bytes(b"")
        return earlier

    def work_left(self, groups: int) -> WorkLeft:
        present = set(self.folder.files())
        records = thread_map(GroupRecord.find_whole, list(map(self._group_record, range(groups))))
        unread, missing, total = [], dict[CorpusPart, int](), 0
        for group, record in enumerate(records):
            counts = record.rows if record else []
            parts = {CorpusPart(group, number): rows for number, rows in enumerate(counts)}
            left = {part: rows for part, rows in parts.items() if part.name not in present}
            if not record or any(f"{self.texts.name}/{part.name}" not in present for part in left):
                unread.append(group)
            missing |= left
            total += sum(counts)
        return WorkLeft(unread, missing, total)

    def clean_up(self) -> None:
        """Deletes the copy of the texts, and what killed workers were writing."""
        self.texts.delete()
        for draft in self.folder.drafts():
            draft.delete()

    def _groups_begun(self) -> int:
        """Counts the groups, up to the last that has any predictions."""
        matches = (re.fullmatch(r"part-(\d+)-\d+\.parquet", name) for name in self.folder.files())
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def _group_record(self, group: int) -> Location:
        return self.state / f"groups/{group:06}.json"


def _of_one_kind(files: list[InputFile], path: Location) -> list[InputFile]:
    """Selects the files to read. None that may hold texts is left out in silence or read twice."""
    files = [file for file in files if not file.is_named(NOT_DATA)]
    kind = next((kind for kind in KINDS if any(file.suffix in kind for file in files)), None)
    if not kind:
        raise InputError(f"{path} has no file that ends in {', '.join(chain(*KINDS))}.")
    if others := [file for file in files if file.suffix not in kind]:
        more = f", and {len(others) - 1:,} more" if others[1:] else ""
        log.warning(f"Passed over {others[0]}{more}. Only {', '.join(kind)} files are read here.")
    taken = [file for file in files if file.suffix in kind]
    [(name, count)] = Counter(f"{file.folder}/{file.plain_name}" for file in taken).most_common(1)
    if count > 1:
        raise InputError(f"{name} is there both packed and unpacked. Keep one, or give a glob.")
    return taken
