"""An objective's examples: built once from the tables, shuffled, and kept as Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.data.tables import SourceTables
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Integers
from keblm_ray.objectives.base import Objective, Tables
from keblm_ray.sources.tables import SCHEMAS
from keblm_ray.storage import Location, Record

ROW_GROUP = 4096
"""Training examples in a Parquet row group, the unit in which they are read and reordered."""


class ExampleCounts(Record):
    train: int
    held_out: int
    lookup: dict[str, int]
    dropped: dict[str, int]


@dataclass(frozen=True)
class ExampleStore:
    folder: Location

    @property
    def is_done(self) -> bool:
        return (self.folder / "counts.json").exists()

    def build(
        self, objective: Objective, sources: Sequence[SourceTables], namers: Sequence[SourceTables]
    ) -> None:
        """`sources` give the objective's table. They and `namers` give the concepts."""
        concepts = _combine([*sources, *namers], "concepts")
        if objective.table == "triples":
            for source in sources:
                _check_named(source, concepts["concept_id"])
        _, first = np.unique(concepts["concept_id"].to_numpy(), return_index=True)
        examples = objective.examples(_combine(sources, objective.table), concepts.take(first))

        # Shuffled once here, so that any row group is a fair sample of all sources.
        train = examples.train.take(np.random.default_rng(0).permutation(len(examples.train)))
        (self.folder / "train.parquet").write_table(train, ROW_GROUP)
        (self.folder / "held_out.parquet").write_table(examples.held_out)
        for name, table in examples.lookup.items():
            (self.folder / f"lookup-{name}.parquet").write_table(table)
        ExampleCounts(
            train=len(train),
            held_out=len(examples.held_out),
            lookup={name: len(table) for name, table in examples.lookup.items()},
            dropped={reason: count for reason, count in examples.dropped.items() if count},
        ).write(self.folder / "counts.json")

    def counts(self) -> ExampleCounts:
        return ExampleCounts.read(self.folder / "counts.json")

    def train(self, rows: Integers) -> pa.Table:
        """The training examples at `rows`, in that order. Reads only their row groups."""
        groups, place = np.unique(rows // ROW_GROUP, return_inverse=True)
        with (self.folder / "train.parquet").open_table() as file:
            table = file.read_row_groups(groups.tolist(), use_threads=False)
        return table.take(place * ROW_GROUP + rows % ROW_GROUP)

    def held_out(self) -> pa.Table:
        return (self.folder / "held_out.parquet").read_table()

    def lookup(self) -> Tables:
        files = {name: self.folder / f"lookup-{name}.parquet" for name in self.counts().lookup}
        return {name: file.read_table().combine_chunks() for name, file in files.items()}


def _check_named(source: SourceTables, named: pa.Array) -> None:
    """A few triples may point outside the sources. If all do, an ontology is missing."""
    triples = source.read("triples")
    heads, tails = (pc.is_in(triples[end], named) for end in ("head_id", "tail_id"))
    if len(triples) and not pc.any(pc.and_(heads, tails)).as_py():
        raise InputError(
            f"{source.source.path}: no triple has a name for both of its concepts. Add the "
            "ontology that names them to the stage's sources."
        )


def _combine(sources: Sequence[SourceTables], name: str) -> pa.Table:
    """The sources' rows, sorted, so that the order of files and lines leaves no trace."""
    tables = [each.read(name) for each in sources if name in each.source.tables]
    table = pa.concat_tables([SCHEMAS[name].empty_table(), *tables])
    return table.sort_by([(f.name, "ascending") for f in table.schema if f.type == pa.string()])
