"""A source's tables: each input is parsed once, and then each range of ids is settled."""

from dataclasses import dataclass
from functools import partial

from keblm_ray.data.phases import Build
from keblm_ray.data.shards import KEY, KeyRange, Shard, Shards, ShardWriter
from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.tally import Tally
from keblm_ray.store import Location, Record

SHARDS, SKIPPED = "shards.json", "skipped.json"


class ShardList(Record):
    """A folder's shards, and what was read and dropped on the way to them."""

    shards: dict[str, list[Shard]]
    tally: Tally

    @classmethod
    def gather(cls, folders: list[Location]) -> tuple[dict[str, Shards], Tally]:
        records = [cls.read(folder / SHARDS) for folder in folders]
        tables = {
            name: Shards.of(zip(folders, (r.shards.get(name, []) for r in records), strict=True))
            for name in dict.fromkeys(name for record in records for name in record.shards)
        }
        return tables, sum((record.tally for record in records), Tally())


class SkippedInput(Record):
    """Marks the folder of an input that could not be read."""

    changed: list[int | None]
    """When each of its files had last been changed."""

    @classmethod
    def now(cls, input: Input) -> "SkippedInput":
        return cls(changed=[file.location.stamp()[1] for file in input])


class TableCounts(Record):
    partitions: int
    rows: dict[str, int]
    """By table. An earlier release had fewer."""
    tally: Tally


@dataclass(frozen=True)
class PreparedSource:
    source: Source
    inputs: list[tuple[Input, Location]]
    """Each with the folder of its raw rows, which is named by its content alone."""
    folder: Location

    @property
    def is_done(self) -> bool:
        return (self.folder / "counts.json").exists()

    @property
    def files(self) -> list[InputFile]:
        return [file for input, _ in self.inputs for file in input]

    def build(self) -> Build:
        distinct = {folder.name: (input, folder) for input, folder in self.inputs}.values()
        parse = partial(_parse, self.source)
        yield [partial(parse, input, folder) for input, folder in distinct if not self._has(folder)]

        raw, parsed = ShardList.gather([folder for _, folder in self.inputs])
        if len(parsed.skipped) == len(self.inputs):
            raise InputError(f"Every file of {self.source.path} is bad. {parsed.skipped[0]}")
        ranges = KeyRange.partitions(sum(each.size for each in raw.values()))
        folders = _partitions(self.folder, len(ranges))
        yield [
            partial(_settle, self.source, raw, keys, folder)
            for keys, folder in zip(ranges, folders, strict=True)
            if not (folder / SHARDS).exists()
        ]

        tables, settled = ShardList.gather(folders)
        rows = {name: tables[name].rows for name in self.source.tables}
        counts = TableCounts(partitions=len(ranges), rows=rows, tally=parsed + settled)
        counts.write(self.folder / "counts.json")

    def counts(self) -> TableCounts:
        return TableCounts.read(self.folder / "counts.json")

    def shards(self) -> dict[str, Shards]:
        return stored_shards(self.folder)

    def _has(self, parsed: Location) -> bool:
        written = ShardList.find(parsed / SHARDS)
        return written is not None and (self.source.skip_bad_files or not written.tally.skipped)


def stored_shards(folder: Location) -> dict[str, Shards]:
    """The tables in the folder of a prepared source."""
    count = TableCounts.read(folder / "counts.json").partitions
    return ShardList.gather(_partitions(folder, count))[0]


def _partitions(folder: Location, count: int) -> list[Location]:
    return [folder / f"{index:05}-of-{count:05}" for index in range(count)]


def _parse(source: Source, input: Input, folder: Location) -> None:
    writer = ShardWriter(folder)
    tally = source.stream(input, writer.add)
    if tally.skipped:
        SkippedInput.now(input).write(folder / SKIPPED)
    ShardList(shards={} if tally.skipped else writer.flush(), tally=tally).write(folder / SHARDS)


def _settle(source: Source, raw: dict[str, Shards], keys: KeyRange, folder: Location) -> None:
    rows = {
        name: raw.get(name, Shards(())).read(keys, schema).drop_columns(KEY)
        for name, schema in source.raw.items()
    }
    tally, writer = Tally(), ShardWriter(folder)
    tables = source.settle(rows, tally)
    for name in source.tables:
        writer.add(name, tables[name])
    ShardList(shards=writer.flush(), tally=tally).write(folder / SHARDS)
