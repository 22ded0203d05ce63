"""Divides the files of a `--corpus` into work, and keeps the folder of its predictions.

The files are read side by side, in groups, and each group is cut into parts of one batch. A part's
predictions are one file, whose name depends only on its position. So whatever is killed, and
however often a part is predicted, each row is there once. Readers of Parquet pass over the
folder's other entries, since their names start with _.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import pyarrow as pa
from pydantic import Field

from keblm_ray.errors import DamageError, InputError, blaming
from keblm_ray.inference.batch_inference import TRUNCATED
from keblm_ray.inference.text_files import CORPUS_RECORD, TextFiles
from keblm_ray.inference.texts import Document, TextReader, in_batches
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, Record, in_folder, thread_map

log = logging.getLogger(__name__)

BYTES_IN_A_GROUP = 4 << 20
"""Small files are read together, up to about this size."""
PART = pa.schema(
    {"file": pa.string(), "line": pa.int64(), "id": pa.string(), "texts": pa.list_(pa.string())}
)
_CUT = b"truncated"
"""A part's metadata counts its rows that were cut, under this key."""

FileGroup = dict[str | None, InputFile]
"""Holds files by their paths in the corpus. Our own tables of PubMed's abstracts have none."""


class CorpusRecord(Record):
    job: str
    """Identifies the command, with its models and dictionaries."""
    version: str = ""
    """These versions of our own rules gave the predictions."""
    document: Document = "line"
    """Plain text is read in these units."""
    files: dict[str, str] = Field({})
    """Holds each file's signature, by its path in the corpus."""
    groups: list[list[str]] = Field([])
    """Lists the files of each group. New files go into new groups, so the others stay valid."""

    def first_groups(self, count: int) -> "CorpusRecord":
        dropped = set(chain(*self.groups[count:])) if count else set(self.files)
        files = {name: signature for name, signature in self.files.items() if name not in dropped}
        return self.model_copy(update={"files": files, "groups": self.groups[:count]})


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
    found: TextFiles
    reader: TextReader
    signatures: dict[str, str]

    @classmethod
    def find(cls, path: Location, out: Location, asked: TextReader) -> Self:
        with blaming("--corpus"):
            found = TextFiles.find(path, out)
            reader = found.reader(asked)
        signatures = thread_map(InputFile.signature, found.files.values())
        return cls(found, reader, dict(zip(found.files, signatures, strict=True)))

    @property
    def files(self) -> dict[str, InputFile]:
        return self.found.files

    @property
    def is_pubmed(self) -> bool:
        return self.found.is_pubmed

    def difference_from(self, earlier: CorpusRecord) -> str | None:
        """Describes a change that would make the earlier predictions wrong, if there is one."""
        for name, signature in earlier.files.items():
            if self.signatures.get(name) != signature:
                return f"{name} has changed or gone"
        if self.is_pubmed and earlier.files and (new := self._new_files(earlier)):
            return f"{new[0]} is new, and may replace or delete citations"
        is_plain = (not self.reader.is_table(self.files[name]) for name in earlier.files)
        if earlier.document != self.reader.document and not self.is_pubmed and any(is_plain):
            return f"they are for --document {earlier.document}"
        return None

    def new_groups(self, earlier: CorpusRecord) -> Iterator[list[str]]:
        """Groups the new files. PubMed's groups are known only once it has been read."""
        names = [] if self.is_pubmed else self._new_files(earlier)
        sizes = thread_map(InputFile.stored_size, [self.files[name] for name in names])
        group, total = [], 0
        for name, size in zip(names, sizes, strict=True):
            group.append(name)
            total += size
            if total >= BYTES_IN_A_GROUP:
                yield group
                group, total = [], 0
        if group:
            yield group

    def _new_files(self, earlier: CorpusRecord) -> list[str]:
        return [name for name in self.files if name not in earlier.files]


@dataclass(frozen=True)
class PredictionFolder:
    folder: Location

    record = in_folder(CORPUS_RECORD)
    log = in_folder("_corpus.log")
    state = in_folder("_state")
    texts = in_folder("_texts")
    """Holds a copy of the corpus in parts, while a command runs."""
    cache = in_folder("_texts/cache")
    """Holds the dictionary's index, for the nodes of a cluster to copy."""
    attempts = in_folder("_state/attempts")
    """Holds an empty file for each time that a worker of the present command began a part."""

    def resume(self, corpus: Corpus, jobs: Sequence[str], version: str) -> CorpusRecord:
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
        self.drop_damaged_parts()
        if earlier.version != version and self._parts():
            version = self._one_version(valid, corpus, version)
        document = corpus.reader.document or "line"
        record = CorpusRecord(
            job=jobs[0], version=version, document=document, files=corpus.signatures, groups=groups
        )
        record.write(self.record)
        return record

    def read_group(self, group: int, files: FileGroup, reader: TextReader) -> None:
        """Stores a group's texts in parts, and then their record."""
        rows = (
            {"file": name, "line": row.line if name else None, "id": row.id, "texts": row.texts}
            for name, file in files.items()
            for row in reader.rows(file, name or "")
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
            raise DamageError(self.texts / part.name, "Run this again.") from None

    def write_part(self, part: CorpusPart, table: pa.Table, columns: Sequence[str]) -> None:
        """Stores predictions, with only the `columns` of any earlier parts."""
        cut = table[TRUNCATED].to_pylist().count(True) if TRUNCATED in table.column_names else 0
        table = table.select(columns or table.column_names)
        (self.folder / part.name).write_table(table.replace_schema_metadata({_CUT: str(cut)}))

    def columns(self) -> list[str]:
        """Returns the columns of the stored parts. Readers of Parquet want them alike in all."""
        first = next(iter(self._parts()), None)
        return first.from_table(lambda file: file.schema_arrow.names) if first else []

    def count_truncated(self) -> int:
        def count(part: Location) -> int:
            return int(
                (part.from_table(lambda file: file.schema_arrow.metadata) or {}).get(_CUT, 0)
            )

        return sum(thread_map(count, self._parts()))

    def drop_damaged_parts(self) -> None:
        """Reads each part against its checksums, and deletes a damaged one to be made again."""

        def check(part: Location) -> None:
            try:
                part.from_table(lambda file: deque(file.iter_batches(512), maxlen=0))
            except DamageError:
                log.warning(f"{part} is damaged, so its rows are answered again.")
                part.delete()

        thread_map(check, self._parts())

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
        self.attempts.delete()
        for draft in self.folder.drafts():
            draft.delete()

    def _one_version(self, earlier: CorpusRecord, corpus: Corpus, version: str) -> str:
        """Returns the version that all predictions will have, where those stored have another.

        A finished folder stays as it is, since someone may rely on it. Any other begins again.
        """
        work = self.work_left(len(earlier.groups))
        if work.unread or work.parts:
            log.warning("Another keblm-ray began these answers, so all rows are answered again.")
            thread_map(Location.delete, self._parts())
            return version
        if earlier.files.keys() != corpus.files.keys():
            raise InputError(
                f"--out: {self.folder} has the answers of another keblm-ray, and those for the new "
                "files would not be like them. Choose a new folder."
            )
        log.info("These answers are another keblm-ray's. For this one's, choose a new folder.")
        return earlier.version

    def _groups_begun(self) -> int:
        """Counts the groups, up to the last that has any predictions."""
        return max((int(part.name.split("-")[1]) + 1 for part in self._parts()), default=0)

    def _parts(self) -> list[Location]:
        names = self.folder.files()
        return [
            self.folder / name for name in names if re.fullmatch(r"part-\d+-\d+\.parquet", name)
        ]

    def _group_record(self, group: int) -> Location:
        return self.state / f"groups/{group:06}.json"
