"""Builds a stage's examples from the sources' tables, in four phases.

1. One task indexes the concepts, so that any later task can name any id.
2. For each range of ids, a task makes their examples, and keys each by a hash of its content.
3. For each range of those keys, a task sorts them, which shuffles them and shows the repeats.
4. One task gathers the held-out set, and the objective's lookups.

The result depends on the rows alone: not on their order, their files or the number of tasks.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keblm_ray.data.prepared_source import SHARDS, PreparedSource, ShardList, partition_folders
from keblm_ray.data.shards import (
    KEY,
    Build,
    KeyRange,
    PartitionGroup,
    Shards,
    ShardWriter,
    pending_groups,
    range_reader,
)
from keblm_ray.errors import InputError
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.objectives.base import FEWEST_TEXTS, Concepts, Objective, Partition
from keblm_ray.runs import examples
from keblm_ray.runs.examples import ExampleCounts, ExampleStore
from keblm_ray.runs.stage import StageDataset
from keblm_ray.sources.dictionaries import Names
from keblm_ray.sources.tables import ID_COLUMNS, SCHEMAS, Tally
from keblm_ray.store import Location, Record, thread_map
from keblm_ray.store.hashing import row_hashes

MOST_ROWS_TO_COUNT = 20_000
"""A larger table is taken to have enough distinct texts, and the driver does not read it."""


class ExcludedNames(Record):
    """Lists the names that tasks hold out, and that pretraining therefore does not read."""

    names: list[str]


@dataclass(frozen=True)
class _Source:
    """Holds those tables of a source that a task needs. The others are empty."""

    path: str
    namespace: str
    tables: dict[str, Shards]

    @classmethod
    def of(cls, prepared: PreparedSource, wanted: Sequence[str]) -> "_Source":
        stored, tables = prepared.shards(), dict.fromkeys(SCHEMAS, Shards(()))
        tables |= {name: stored[name] for name in ("concepts", *wanted) if name in stored}
        return cls(prepared.source.path, prepared.source.namespace, tables)

    def read(self, name: str, keys: KeyRange) -> pa.Table:
        """Reads a range of a table, with ids that are unique across namespaces."""
        table = self.tables[name].read(keys, SCHEMAS[name]).drop_columns(KEY)
        for index, column in enumerate(table.column_names):
            if column in ID_COLUMNS:
                ids = pc.binary_join_element_wise(self.namespace, table[column], "/")
                table = table.set_column(index, column, ids)
        return table


@dataclass(frozen=True)
class _Builder:
    """Has a method for each phase, which runs in a Ray task."""

    objective: Objective
    reads: tuple[str, ...]
    sources: list[_Source]
    store: ExampleStore
    excluded: frozenset[str]
    earlier_rows: dict[str, int]

    @property
    def scratch(self) -> Location:
        return self.store.folder / "scratch"

    def index(self) -> None:
        # A few rows of a user's own add to an ontology, and must not rename its concepts.
        largest_first = sorted(self.sources, key=lambda source: -source.tables["concepts"].rows)
        rows = pa.concat_tables(source.read("concepts", KeyRange()) for source in largest_first)
        concepts = Concepts.of(rows)
        for source in self.sources:
            _check_named(source, concepts)
        if self.excluded:
            gone = rows.filter(is_among(rows["name"], self.excluded)).select(["concept_id"])
            (self.scratch / "excluded.arrow").write_mappable(gone)
            is_gone = pc.is_in(rows["concept_id"], gone["concept_id"])
            concepts = Concepts.of(rows.filter(pc.invert(is_gone)))
        if self.objective.finds_mentions:
            for name, table in self.objective.index_names(self._all_names(concepts)).items():
                (self.scratch / "index" / name).write_mappable(table)
        (self.scratch / "nodes.arrow").write_mappable(concepts.nodes)
        (self.scratch / "ids.arrow").write_mappable(concepts.ids)

    def make(self, group: PartitionGroup) -> None:
        # A table's shard has only a narrow range of ids, so each range reads its own.
        concepts = self._concepts()
        gone = (self.scratch / "excluded.arrow").map_table() if self.excluded else None
        for keys, folder in group:
            self._make_partition(keys, folder, concepts, gone)

    def _make_partition(
        self, keys: KeyRange, folder: Location, concepts: Concepts, gone: pa.Table | None
    ) -> None:
        tables = {name: self._read(name, keys) for name in self.reads}
        tally, writer = Tally(), ShardWriter(folder)
        if gone is not None:
            ids = gone["concept_id"].combine_chunks()
            tables = {name: _exclude(tables[name], self.excluded, ids, tally) for name in tables}

        partition = Partition(tables, concepts, self._table_rows(concepts), keys == KeyRange())
        made = self.objective.examples(partition)
        writer.add("train", made.train, self.objective.order_keys(made.train, partition))
        writer.add("held_out", made.held_out, row_hashes(made.held_out))
        ShardList(shards=writer.flush(), tally=tally + made.tally).write(folder / SHARDS)

    def shuffle(self, train: Shards, group: PartitionGroup) -> None:
        with range_reader(train, group) as read:
            for keys, file in group:
                file.write_table(_in_order(read(keys)), examples.ROW_GROUP)

    def finish(self, made: dict[str, Shards], tally: Tally, files: list[Location]) -> None:
        held_out = _in_order(made["held_out"].read(KeyRange()))
        self.store.held_out_file.write_table(held_out)
        train = (file.read_table() for file in files)
        concepts = self._concepts()
        lookup = self.objective.lookup(concepts, train, held_out)
        for name, table in lookup.items():
            self.store.lookup_file(name).write_mappable(table)

        rows = thread_map(Location.count_rows, files)
        repeats = sum(shards.rows for shards in made.values()) - sum(rows) - len(held_out)
        tally.drop("reads the same as another example", repeats)
        counts = ExampleCounts(
            files=rows,
            held_out=len(held_out),
            lookup=list(lookup),
            dropped=tally.dropped,
            suspicious=list(tally.suspicious),
            table_rows={name: rows for name, rows in self._table_rows(concepts).items() if rows},
        )
        counts.write(self.store.counts_file)
        self.scratch.delete()

    def _table_rows(self, concepts: Concepts) -> dict[str, int]:
        """Returns the sizes to which the held-out share is fitted."""
        sizes = {name: _count_rows(self.sources, name) for name in SCHEMAS}
        # Descriptions may come without any names, as ChEBI-20's do.
        nameless = [source for source in self.sources if not source.tables["concepts"].rows]
        sizes["concepts"] = max(len(concepts.ids), _count_rows(nameless, "descriptions"))
        # A table that has shrunk would get a larger share, of rows that the start has trained on.
        return {name: max(rows, self.earlier_rows.get(name, 0)) for name, rows in sizes.items()}

    def _concepts(self) -> Concepts:
        ids, nodes = ((self.scratch / name).map_table() for name in ("ids.arrow", "nodes.arrow"))
        names = (self.scratch / "index").files() if self.objective.finds_mentions else ()
        return Concepts(ids, nodes, {n: (self.scratch / "index" / n).map_table() for n in names})

    def _all_names(self, concepts: Concepts) -> Names:
        """Reads the names of all `concepts`, but for those that a task holds out."""
        names = self._read("names", KeyRange())
        labels = concepts.find(names["concept_id"])["name"]
        is_kept = labels.is_valid().to_numpy(zero_copy_only=False)
        if self.excluded:
            is_kept &= ~is_among(names["name"], self.excluded)
        return Names(names.filter(is_kept), names.set_column(1, "name", labels).filter(is_kept), [])

    def _read(self, name: str, keys: KeyRange) -> pa.Table:
        """Reads the rows sorted, so that the order of sources, files and lines has no effect."""
        table = pa.concat_tables(source.read(name, keys) for source in self.sources)
        texts = (field.name for field in table.schema if field.type == pa.string())
        return table.sort_by([(column, "ascending") for column in texts])


def build_examples(
    dataset: StageDataset,
    sources: Sequence[PreparedSource],
    name_sources: Sequence[PreparedSource],
    excluded: frozenset[str] = frozenset(),
) -> Build:
    """Yields each phase's tasks. `name_sources` only name the concepts of `sources`."""
    store, objective = dataset.store, dataset.objective
    reads = objective.reads
    if objective.stand_ins and _has_few_texts(sources, objective.table):
        reads += objective.stand_ins
    wanted = (*reads, "names") if objective.finds_mentions else reads
    inputs = [
        _Source.of(source, wanted if source in sources else ["names"])
        for source in sorted([*sources, *name_sources], key=lambda source: source.folder.name)
    ]
    excluded = excluded if objective.reads_names else frozenset()
    builder = _Builder(objective, reads, inputs, store, excluded, dataset.earlier_rows)
    yield [] if (builder.scratch / "ids.arrow").exists() else [builder.index]

    size = sum(source.tables[name].size for source in inputs for name in reads)
    size += objective.bytes_per_concept * _count_rows(inputs, "concepts")
    ranges = KeyRange.partitions(size)
    folders = partition_folders(builder.scratch, len(ranges))
    groups = pending_groups(ranges, folders, ShardList.find_in)
    yield [partial(builder.make, group) for group in groups]

    made, tally = ShardList.gather(folders)
    ranges = KeyRange.partitions(made["train"].size)
    files = [store.train_file(index) for index in range(len(ranges))]
    groups = pending_groups(ranges, files, Location.exists)
    yield [partial(builder.shuffle, made["train"], group) for group in groups]
    yield [partial(builder.finish, made, tally, files)]


def _has_few_texts(prepared: Sequence[PreparedSource], table: str) -> bool:
    """Counts distinct texts, since an ontology may give all its terms the same comment."""
    sources = [_Source.of(source, [table]) for source in prepared]
    if _count_rows(sources, table) > MOST_ROWS_TO_COUNT:
        return False
    rows = pa.concat_tables(source.read(table, KeyRange()) for source in sources)
    return len(pc.unique(rows["text"])) < FEWEST_TEXTS


def _count_rows(sources: list[_Source], table: str) -> int:
    return sum(source.tables[table].rows for source in sources)


def _in_order(table: pa.Table) -> pa.Table:
    """Returns one row for each key, in the order of the keys."""
    _, first = np.unique(table[KEY].to_numpy(), return_index=True)
    return table.drop_columns(KEY).take(first)


def _check_named(source: _Source, concepts: Concepts) -> None:
    """Refuses a source if no triple of a sample has names. A few may lack them."""
    triples = source.read("triples", KeyRange.partitions(source.tables["triples"].size)[0])
    heads, tails = (concepts.find(triples[end])["name"].is_valid() for end in ID_COLUMNS[1:])
    if len(triples) and not pc.any(pc.and_(heads, tails)).as_py():
        raise InputError(
            f"{source.path}: no triple has a name for both of its concepts. Add the source that "
            f"names them, with the namespace {source.namespace}."
        )


def is_among(names: pa.ChunkedArray, texts: Collection[str]) -> NDArray[np.bool_]:
    """Returns whether each name is one of `texts`, whatever its case and punctuation."""
    blocks = (names.slice(start, 65_536) for start in range(0, len(names), 65_536))
    found = (normalize_name(name) in texts for block in blocks for name in block.to_pylist())
    return np.fromiter(found, bool, len(names))


def _exclude(rows: pa.Table, texts: Collection[str], concepts: pa.Array, tally: Tally) -> pa.Table:
    """Drops the names among `texts`, and all rows of the `concepts` that prefer such a name."""
    for column in (column for column in ID_COLUMNS if column in rows.column_names):
        is_kept = pc.invert(pc.is_in(rows[column], concepts))
        rows = tally.keep(rows, is_kept, "a task holds out its concept's preferred name")
    if "name" in rows.column_names:
        rows = tally.keep(rows, ~is_among(rows["name"], texts), "a task holds this name out")
    return rows
