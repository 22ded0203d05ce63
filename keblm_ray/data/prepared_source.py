"""Builds a source's tables: each input is parsed once, and then each range of ids is settled.

A task parses a whole input, or one piece of a large release. Both give the same rows in the same
folder, so how an input was parsed is no part of any name.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from typing import Self

import pyarrow as pa

from keblm_ray.data.shards import (
    KEY,
    Build,
    KeyRange,
    PartitionGroup,
    Shard,
    Shards,
    ShardWriter,
    pending_groups,
    range_reader,
    side_by_side,
)
from keblm_ray.errors import DamageError, InputError
from keblm_ray.sources.base import Input, Sink, Source
from keblm_ray.sources.pieces import NOTE_SCHEMA, Note, Notes, Piece, PiecewiseSource
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.slices import plain_size
from keblm_ray.sources.tables import RawRows, Tally
from keblm_ray.store import Location, Record, best_effort, fingerprint, thread_map
from keblm_ray.store.downloads import copy_kept
from keblm_ray.store.hashing import shared_hashes
from keblm_ray.store.record import SizedRecord

log = logging.getLogger(__name__)

SHARDS, COUNTS, SKIPPED = "shards.json", "counts.json", "skipped.json"
NOTES = "notes.parquet"
PIECE_BYTES = 128 << 20
"""A task parses about this much of a release, which takes it some seconds."""


class SkippedInput(Record):
    """Marks the folder of an input that could not be read."""

    changed: list[int]
    """Its files had last been changed at these times."""


class GzipDigests(Record):
    """Records what parsing saw of gzip files, whose signatures cover only their last members."""

    changed: list[int]
    digests: list[str]


@dataclass(frozen=True)
class PlannedInput:
    """Holds the files that one task parses, and the folder of their raw rows."""

    files: Input
    signatures: list[str]
    folder: Location

    @classmethod
    def of(cls, files: Input, settings: object, parsed: Location, may_skip: bool) -> Self:
        """Names the folder in `parsed` by the settings and by the files' present content."""
        signatures = [file.signature() for file in files]
        name = fingerprint(settings, *signatures)
        skipped = may_skip and SkippedInput.find_whole(parsed / name / SKIPPED)
        # A download that repairs a file may leave its signature as it was.
        if skipped and skipped.changed != _change_times(files):
            name = fingerprint(name, _change_times(files))
        elif digests := _changed_digests(files, _digests_file(parsed / name)):
            name = fingerprint(name, digests)
        return cls(files, signatures, parsed / name)

    def parse(
        self, source: Source, sink: Sink, piece: Callable[[RawRows], None] | None = None
    ) -> Tally:
        """Refuses other content than was planned, which would be stored under the wrong name."""
        changed, seen = _change_times(self.files), dict[str, str]()
        names = " or ".join(map(str, self.files))
        error = InputError(f"{names} has changed since the command began. Run it again.")
        if [file.signature() for file in self.files] != self.signatures:
            raise error
        hashed = [
            replace(file, on_digest=partial(seen.__setitem__, str(file))) for file in self.files
        ]
        tally = source.stream(tuple(hashed), sink, piece=piece)
        if _change_times(self.files) != changed:
            raise error
        if piece:
            return tally
        if tally.skipped:
            SkippedInput(changed=changed).write(self.folder / SKIPPED)
        else:
            self.record_digests(seen)
        return tally

    def record_digests(self, seen: dict[str, str]) -> None:
        """Stores the digests of the gzip files. It reads those that parsing has not `seen`."""
        if gzips := _long_gzips(self.files):
            digests = [seen.get(str(file)) or file.location.digest() for file in gzips]
            record = GzipDigests(changed=_change_times(gzips), digests=digests)
            record.write(_digests_file(self.folder))

    def phases(self, source: Source) -> list[list[Piece]]:
        """Returns the input's pieces, if several tasks would gain anything."""
        with suppress(InputError):  # The task that parses it whole tells the fault, or skips it.
            if (
                isinstance(source, PiecewiseSource)
                and sum(map(plain_size, self.files)) > PIECE_BYTES
            ):
                phases = source.pieces(self.files, PIECE_BYTES)
                return phases if max(map(len, phases)) > 1 else []
        return []

    def pieces_folder(self) -> Location:
        """Returns a folder of its own for each way in which the input may be divided."""
        return self.folder / f"pieces-{fingerprint(PIECE_BYTES, _change_times(self.files))}"


class ShardList(SizedRecord):
    """Lists a folder's shards, and what was read and dropped on the way to them."""

    shards: dict[str, list[Shard]]
    tally: Tally

    def names(self) -> list[str]:
        return [shard.file for table in self.shards.values() for shard in table]

    @classmethod
    def find_in(cls, folder: Location) -> "ShardList | None":
        """Also returns None if the folder is damaged, so that its task runs again."""
        try:
            return cls.of_whole_folder(folder / SHARDS)
        except DamageError as error:
            log.warning(f"{error} It is prepared again.")
            (folder / SHARDS).delete()
            return None

    @classmethod
    def gather(cls, folders: list[Location]) -> tuple[dict[str, Shards], Tally]:
        """Returns each table's shards in all these folders, and the sum of their tallies."""
        records = thread_map(cls.read, [folder / SHARDS for folder in folders])
        tables = {}
        for name in dict.fromkeys(name for record in records for name in record.shards):
            shards = (record.shards.get(name, []) for record in records)
            tables[name] = Shards.of(zip(folders, shards, strict=True))
        return tables, sum((record.tally for record in records), Tally())


class PieceShards(ShardList):
    """Marks one piece of an input as parsed. Its notes lie beside its shards."""

    def names(self) -> list[str]:
        return [*super().names(), NOTES]


class TableCounts(Record):
    """Marks a source's tables as finished."""

    partitions: int
    rows: dict[str, int]
    tally: Tally


@dataclass(frozen=True)
class PreparedSource:
    """Holds a source with its inputs, and the folder of the tables that they give."""

    source: Source
    inputs: list[PlannedInput]
    folder: Location

    @property
    def is_done(self) -> bool:
        return (self.folder / COUNTS).exists()

    @property
    def files(self) -> list[InputFile]:
        return [file for input in self.inputs for file in input.files]

    def for_workers(self, shared: Location | None) -> Self:
        """Returns the same tables, to be built from a download's copy below `shared`, if given."""
        copy = cache(lambda location: copy_kept(location, shared) if shared else location)

        def moved(input: PlannedInput) -> PlannedInput:
            files = (replace(file, location=copy(file.location)) for file in input.files)
            return replace(input, files=tuple(files))

        inputs = list(map(moved, self.inputs))
        return replace(self, source=self.source.for_workers(shared), inputs=inputs)

    def build(self) -> Build:
        """Yields the tasks that parse the inputs, and then those that settle the tables."""
        distinct = {input.folder.name: input for input in self.inputs}.values()
        pending = compress(distinct, thread_map(self._needs_parsing, distinct))
        yield from side_by_side(_parsing(self.source, input) for input in pending)

        raw, parsed = ShardList.gather([input.folder for input in self.inputs])
        if len(parsed.skipped) == len(self.inputs):
            raise InputError(f"Every file of {self.source.path} is bad. {parsed.skipped[0]}")
        ranges = KeyRange.partitions(sum(table.size for table in raw.values()))
        folders = partition_folders(self.folder, len(ranges))
        groups = pending_groups(ranges, folders, ShardList.find_in)
        yield [partial(_settle, self.source, raw, group) for group in groups]

        tables, settled = ShardList.gather(folders)
        rows = {name: tables[name].rows for name in self.source.tables}
        counts = TableCounts(partitions=len(ranges), rows=rows, tally=parsed + settled)
        counts.write(self.folder / COUNTS)

    def discard_if_damaged(self) -> bool:
        """Returns whether the tables were damaged. They then no longer count as done."""
        if not self.is_done:
            return False
        counts = TableCounts.find_whole(self.folder / COUNTS)
        folders = partition_folders(self.folder, counts.partitions) if counts else []
        if counts and all(thread_map(ShardList.find_in, folders)):
            return False
        (self.folder / COUNTS).delete()
        return True

    def counts(self) -> TableCounts:
        return TableCounts.read(self.folder / COUNTS)

    def shards(self) -> dict[str, Shards]:
        return stored_shards(self.folder)

    def _needs_parsing(self, input: PlannedInput) -> bool:
        written = ShardList.find_in(input.folder)
        return written is None or (bool(written.tally.skipped) and not self.source.skip_bad_files)


def stored_shards(folder: Location) -> dict[str, Shards]:
    """Returns the tables in the folder of a prepared source."""
    count = TableCounts.read(folder / COUNTS).partitions
    return ShardList.gather(partition_folders(folder, count))[0]


def partition_folders(folder: Location, count: int) -> list[Location]:
    return [folder / f"{index:05}-of-{count:05}" for index in range(count)]


def _parsing(source: Source, input: PlannedInput) -> Build:
    """Parses a large release in pieces, and any other input whole.

    So is one with a piece that is refused. Either the cut was in a wrong place, or the file has a
    fault, whose line only the whole file tells.
    """
    if phases := input.phases(source):
        root, done = input.pieces_folder(), list[Location]()
        for phase, pieces in enumerate(phases):
            folders = [root / f"{phase}-{index:05}" for index in range(len(pieces))]
            found = zip(pieces, folders, thread_map(PieceShards.find_in, folders), strict=True)
            task = partial(_parse_piece, source, input, tuple(done))
            yield [partial(task, piece, folder) for piece, folder, record in found if not record]
            if not all(thread_map(PieceShards.find_in, folders)) or root != input.pieces_folder():
                break
            done += folders
        else:
            yield [partial(_join_pieces, input, done)]
            return
        log.info(f"{input.files[0]} could not be parsed in pieces, so one task parses it whole.")
        root.discard()
    yield [partial(_parse, source, input)]


def _parse_piece(
    source: Source, input: PlannedInput, earlier: Sequence[Location], piece: Piece, folder: Location
) -> None:
    """Stores the piece's rows and notes, and then a record, unless the piece is refused."""
    tables = thread_map(Location.read_table, [other / NOTES for other in earlier])
    notes = Notes([Note(**row) for table in tables for row in table.to_pylist()])
    writer, known = ShardWriter(folder), len(notes.items)
    try:
        tally = input.parse(source, writer.add, lambda rows: piece(rows, notes))
    except InputError:
        return
    if not tally.skipped:
        added = pa.Table.from_pylist([note._asdict() for note in notes.items[known:]], NOTE_SCHEMA)
        (folder / NOTES).write_table(added, plain=True)
        PieceShards(shards=writer.flush(), tally=tally).write(folder / SHARDS)


def _join_pieces(input: PlannedInput, folders: list[Location]) -> None:
    """Lists the pieces' shards, in their order, as those of the whole input."""
    tables, tally = ShardList.gather(folders)
    inside = f"{input.folder.path}/"
    shards = {
        name: [
            shard.model_copy(update={"file": file.path.removeprefix(inside)})
            for file, shard in table.files
        ]
        for name, table in tables.items()
    }
    input.record_digests({})
    ShardList(shards=shards, tally=tally).write(input.folder / SHARDS)


def _parse(source: Source, input: PlannedInput) -> None:
    writer = ShardWriter(input.folder)
    tally = input.parse(source, writer.add)
    shards = {} if tally.skipped else writer.flush()
    ShardList(shards=shards, tally=tally).write(input.folder / SHARDS)


def _settle(source: Source, raw: dict[str, Shards], group: PartitionGroup) -> None:
    with ExitStack() as stack:
        readers = {
            name: stack.enter_context(range_reader(raw.get(name, Shards(())), group, schema))
            for name, schema in source.raw.items()
        }
        for keys, folder in group:
            rows = {name: read(keys).drop_columns(KEY) for name, read in readers.items()}
            tally, writer = Tally(), ShardWriter(folder)
            tables = source.settle(rows, tally)
            ids = [tables[name].column(0) for name in source.tables]
            for name, hashed in zip(source.tables, shared_hashes(ids), strict=True):
                writer.add(name, tables[name], hashed)
            ShardList(shards=writer.flush(), tally=tally).write(folder / SHARDS)
            del rows, tables, ids  # They would stay in memory while the next range is read.


def _digests_file(raw_rows: Location) -> Location:
    """The tables' names depend on this file, so it lies outside `parsed/`, which users empty."""
    return raw_rows.parent.parent / f"gzip-digests/{raw_rows.name}.json"


def _changed_digests(files: Input, record: Location) -> list[str] | None:
    """Returns the gzip files' digests, if they are not those that were parsed."""
    gzips = _long_gzips(files)
    parsed = GzipDigests.find_whole(record) if gzips else None
    if not parsed or parsed.changed == (changed := _change_times(gzips)):
        return None
    digests = [file.location.digest() for file in gzips]
    if digests != parsed.digests:
        return digests
    # They were only copied or touched, and need not be hashed again.
    best_effort(partial(GzipDigests(changed=changed, digests=digests).write, record))
    return None


def _long_gzips(files: Input) -> Input:
    return tuple(file for file in files if file.is_long_gzip)


def _change_times(files: Input) -> list[int]:
    return [file.location.stamp()[1] for file in files]
