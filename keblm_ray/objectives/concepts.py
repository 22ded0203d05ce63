"""All of a stage's concepts, in Arrow tables that every task on a machine can share."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.store import hashes


@dataclass(frozen=True)
class Concepts:
    """Concepts with the same types and name are one node, since the model sees only the words.

    OMIM and Orphanet list many diseases twice, and one's true triple is no negative for the other.
    """

    ids: pa.Table
    """A row has an id's hash in `key`, ascending, and its concept's `name`, `types` and `node`."""
    nodes: pa.Table
    """A row has a `name`, and the range `start`, `stop` of the nodes with the same types."""

    @classmethod
    def of(cls, concepts: pa.Table) -> "Concepts":
        """Indexes a `concepts` table. Where an id is listed twice, its first row counts."""
        keys, first = np.unique(hashes(concepts["concept_id"]), return_index=True)
        concepts = concepts.take(first).combine_chunks()
        types = pc.binary_join(concepts["types"], "|")
        namespace = pc.list_element(pc.split_pattern(concepts["concept_id"], "/", max_splits=1), 0)
        kinds = pc.if_else(pc.equal(types, ""), namespace, types)
        kind = pc.rank(kinds, tiebreaker="dense").to_numpy().astype(np.int64)
        name = pc.rank(pc.utf8_lower(concepts["name"]), tiebreaker="dense").to_numpy()

        kind_and_name = kind << 32 | name.astype(np.int64)
        _, first, node = np.unique(kind_and_name, return_index=True, return_inverse=True)
        nodes = {
            "name": concepts["name"].take(first),
            "start": np.searchsorted(kind[first], kind[first], "left"),
            "stop": np.searchsorted(kind[first], kind[first], "right"),
        }
        ids = {"key": keys, "name": concepts["name"], "types": concepts["types"], "node": node}
        return cls(pa.table(ids), pa.table(nodes))

    def find(self, ids: pa.ChunkedArray) -> pa.Table:
        """Returns a row for each of `ids`, which is all nulls where there is no such concept."""
        keys, wanted = self.ids["key"].to_numpy(), hashes(ids)
        rows = np.searchsorted(keys, wanted)
        is_there = rows < len(keys)
        is_there[is_there] = keys[rows[is_there]] == wanted[is_there]
        return self.ids.take(pa.array(rows, mask=~is_there))


def pair_keys(heads: pa.ChunkedArray, tails: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns what each triple is held out by: its two names, sorted, which its inverse shares.

    A key is null where a name is.
    """
    names = pc.utf8_lower(heads), pc.utf8_lower(tails)
    first = pc.min_element_wise(*names, skip_nulls=False)
    return pc.binary_join_element_wise(first, pc.max_element_wise(*names), "\t")
