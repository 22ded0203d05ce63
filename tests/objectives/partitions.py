"""An objective's examples from a few rows, without files."""

import pyarrow as pa

from keblm_ray.objectives.base import Concepts, Partition
from keblm_ray.sources.tables import SCHEMAS


def table(name, rows):
    names = SCHEMAS[name].names
    return pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in rows], SCHEMAS[name])


def examples_of(objective, concepts, **rows):
    """Returns the examples, and the lookup."""
    sizes = {"concepts": len(concepts)} | {name: len(own) for name, own in rows.items()}
    tables = {name: table(name, rows.get(name, [])) for name in objective.reads}
    index = Concepts.of(table("concepts", concepts))
    examples = objective.examples(Partition(tables, index, sizes, is_whole=True))
    return examples, objective.lookup(index, iter([examples.train]), examples.held_out)
