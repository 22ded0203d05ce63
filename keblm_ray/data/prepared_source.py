"""A source's tables: each input is parsed once, and then each range of ids is settled."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from keblm_ray.data.inputs import PlannedInput
from keblm_ray.data.phases import Build
from keblm_ray.data.shards import KEY, KeyRange, Shard, Shards, ShardWriter
from keblm_ray.data.shares import Reader, Share, Target, reading, shares_left
from keblm_ray.errors import DamageError, InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.sources.base import Source
from keblm_ray.sources.tally import Tally
from keblm_ray.store import Location, Record, in_threads
from keblm_ray.store.checksums import Sized

log = logging.getLogger(__name__)

SHARDS = "shards.json"


class ShardList(Sized):
    """A folder's shards, and what was read and dropped on the way to them."""

    shards: dict[str, list[Shard]]
    tally: Tally

    def names(self) -> list[str]:
        return [shard.file for own in self.shards.values() for shard in own]

    @classmethod
    def find_in(cls, folder: Location) -> "ShardList | None":
        """None also if the folder is damaged, so that the job which fills it runs again."""
        try:
            return cls.of_whole_folder(folder / SHARDS)
        except DamageError as error:
            log.warning(f"{error} It is prepared again.")
            (folder / SHARDS).delete()
            return None

    @classmethod
    def gather(cls, folders: list[Location]) -> tuple[dict[str, Shards], Tally]:
        records = in_threads(cls.read, [folder / SHARDS for folder in folders])
        tables = {
            name: Shards.of(zip(folders, (r.shards.get(name, []) for r in records), strict=True))
            for name in dict.fromkeys(name for record in records for name in record.shards)
        }
        return tables, sum((record.tally for record in records), Tally())


class TableCounts(Record):
    partitions: int
    rows: dict[str, int]
    """By table. An earlier release had fewer."""
    tally: Tally


@dataclass(frozen=True)
class PreparedSource:
    source: Source
    inputs: list[PlannedInput]
    folder: Location

    @property
    def is_done(self) -> bool:
        return (self.folder / "counts.json").exists()

    @property
    def files(self) -> list[InputFile]:
        return [file for input in self.inputs for file in input.files]

    def build(self) -> Build:
        distinct = {input.folder.name: input for input in self.inputs}.values()
        are_parsed = in_threads(self._is_parsed, distinct)
        yield [
            partial(_parse, self.source, input)
            for input, is_parsed in zip(distinct, are_parsed, strict=True)
            if not is_parsed
        ]

        raw, parsed = ShardList.gather([input.folder for input in self.inputs])
        if len(parsed.skipped) == len(self.inputs):
            raise InputError(f"Every file of {self.source.path} is bad. {parsed.skipped[0]}")
        ranges = KeyRange.partitions(sum(each.size for each in raw.values()))
        folders = _partitions(self.folder, len(ranges))
        shares = shares_left(ranges, folders, ShardList.find_in)
        yield [partial(_settle, self.source, raw, share) for share in shares]

        tables, settled = ShardList.gather(folders)
        rows = {name: tables[name].rows for name in self.source.tables}
        counts = TableCounts(partitions=len(ranges), rows=rows, tally=parsed + settled)
        counts.write(self.folder / "counts.json")

    def discard_if_damaged(self) -> bool:
        if not self.is_done:
            return False
        counts = TableCounts.find_whole(self.folder / "counts.json")
        folders = _partitions(self.folder, counts.partitions) if counts else []
        if counts and all(in_threads(ShardList.find_in, folders)):
            return False
        (self.folder / "counts.json").delete()
        return True

    def counts(self) -> TableCounts:
        return TableCounts.read(self.folder / "counts.json")

    def shards(self) -> dict[str, Shards]:
        return stored_shards(self.folder)

    def _is_parsed(self, input: PlannedInput) -> bool:
        written = ShardList.find_in(input.folder)
        return written is not None and (self.source.skip_bad_files or not written.tally.skipped)


def stored_shards(folder: Location) -> dict[str, Shards]:
    """The tables in the folder of a prepared source."""
    count = TableCounts.read(folder / "counts.json").partitions
    return ShardList.gather(_partitions(folder, count))[0]


def _partitions(folder: Location, count: int) -> list[Location]:
    return [folder / f"{index:05}-of-{count:05}" for index in range(count)]


def _parse(source: Source, input: PlannedInput) -> None:
    writer = ShardWriter(input.folder)
    tally = input.parse(source, writer.add)
    shards = {} if tally.skipped else writer.flush()
    ShardList(shards=shards, tally=tally).write(input.folder / SHARDS)


def _settle(source: Source, raw: dict[str, Shards], share: Share) -> None:
    with ExitStack() as stack:
        readers = {
            name: stack.enter_context(reading(raw.get(name, Shards(())), share, schema))
            for name, schema in source.raw.items()
        }
        for target in share:
            _settle_one(source, readers, target)


def _settle_one(source: Source, readers: dict[str, Reader], target: Target) -> None:
    rows = {name: read(target.keys).drop_columns(KEY) for name, read in readers.items()}
    tally, writer = Tally(), ShardWriter(target.place)
    tables = source.settle(rows, tally)
    for name in source.tables:
        writer.add(name, tables[name])
    ShardList(shards=writer.flush(), tally=tally).write(target.place / SHARDS)
