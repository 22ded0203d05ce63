"""Descriptions made from triples, as BioLORD makes them.

    a name of the concept: a more general concept which RELATION a related concept
    renal cyst: kidney anomaly which is a finding of nephronophthisis

A concept has names × triples × general concepts of these. They are numbered, and a sample of the
numbers is worded, so a concept with a million of them never has them listed.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.model.batch import Integers, places_in
from keblm_ray.sources.tables import first_of_each
from keblm_ray.store import hashes

PARENTHOOD = ("is a", "is a child of", "is narrower than")
"""The relations whose tail is the more general concept."""
UNKNOWN = "something"
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class _Runs:
    """A table with all rows of one concept together."""

    rows: pa.Table
    start: Integers
    count: Integers

    @classmethod
    def of(cls, table: pa.Table, ids: pa.Array, distinct: list[str]) -> "_Runs":
        table = first_of_each(table, ["concept_id", *distinct])
        concept = pc.index_in(table["concept_id"], ids).fill_null(len(ids)).to_numpy()
        count = np.bincount(concept, minlength=len(ids) + 1)[:-1]
        return cls(table.take(np.argsort(concept, kind="stable")), np.cumsum(count) - count, count)

    def pick(self, concept: Integers, numbers: Integers) -> tuple[pa.Table, Integers]:
        """The rows that the numbers' lowest digits name, and what is left of the numbers."""
        rest, digits = np.divmod(numbers, self.count[concept])
        return self.rows.take(self.start[concept] + digits), rest


def generate(
    ids: pa.Array, types: pa.ChunkedArray, wanted: Integers, names: pa.Table, facts: pa.Table
) -> pa.Table:
    """Up to `wanted` distinct descriptions of each of `ids`, as the rows of `names` with a `text`.

    `facts` has `concept_id`, `relation`, and the related concept's name in `tail`.
    """
    names = names.append_column("lower", pc.utf8_lower(names["name"]))
    runs = (
        _Runs.of(facts, ids, ["relation", "tail"]),
        _Runs.of(names, ids, ["lower"]),
        _Runs.of(_generals(ids, types, facts), ids, ["general"]),
    )
    concept, numbers = _sample(np.prod([each.count for each in runs], axis=0), wanted, hashes(ids))
    fact, numbers = runs[0].pick(concept, numbers)
    name, numbers = runs[1].pick(concept, numbers)
    general = runs[2].pick(concept, numbers)[0]["general"]

    general = pc.if_else(pc.equal(general, fact["tail"]), UNKNOWN, general)  # Not "X which is a X".
    words = pc.binary_join_element_wise(general, "which", fact["relation"], fact["tail"], " ")
    return name.append_column("text", pc.binary_join_element_wise(name["name"], words, ": "))


def _generals(ids: pa.Array, types: pa.ChunkedArray, facts: pa.Table) -> pa.Table:
    """Each concept's parents and types, or else a word that fits anything."""
    columns = ["concept_id", "general"]
    parents = facts.filter(pc.is_in(facts["relation"], pa.array(PARENTHOOD)))
    words = pc.utf8_lower(pc.replace_substring(pc.list_flatten(types), "_", " "))
    typed = pa.table([ids.take(pc.list_parent_indices(types)), words], columns)
    known = pa.concat_tables([pa.table([parents["concept_id"], parents["tail"]], columns), typed])
    rest = ids.filter(pc.invert(pc.is_in(ids, known["concept_id"])))
    return pa.concat_tables([known, pa.table([rest, pa.repeat(UNKNOWN, len(rest))], columns)])


def _sample(possible: Integers, wanted: Integers, seeds: Integers) -> tuple[Integers, Integers]:
    """For each concept, distinct numbers below `possible`: each one's concept, and the number.

    A stride that shares no factor with the range visits no number twice, and one near the golden
    section spreads the visits evenly.
    """
    size = np.maximum(possible, 1)
    stride = np.maximum(1, (GOLDEN * size).astype(np.int64))
    while (shares := np.gcd(stride, size) > 1).any():
        stride[shares] += 1
    counts = np.clip(wanted, 0, possible)
    concept = np.repeat(np.arange(len(counts)), counts)
    return concept, ((seeds % size)[concept] + places_in(counts) * stride[concept]) % size[concept]
