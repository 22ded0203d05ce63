"""An order in which pairs that share a word stand together, so that a batch has hard rivals.

Any model tells "renal cyst" from a random name. It learns more from "renal failure".
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.model.batch import Integers
from keblm_ray.store import hashes
from keblm_ray.store.hashing import row_hashes

CONCEPTS_IN_A_GROUP = 8
"""A common word is shared out over many groups, or it would fill whole batches."""
OWN_BITS = 2**24 - 1
"""Those of a key that tell the rows of one group apart."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def lookalike_keys(pairs: pa.Table, all_names: pa.ChunkedArray) -> Integers:
    """A key for each pair to be sorted by. It follows from that pair and `all_names` alone.

    A pair draws one word of its second text, among those that several of `all_names` have.
    """
    own, split = row_hashes(pairs), pc.utf8_split_whitespace(pairs["second"].combine_chunks())
    words, pair_of = pc.list_flatten(split), pc.list_parent_indices(split).to_numpy()
    uses = _uses(words, all_names)
    is_shared = uses > 1
    words, pair_of, uses = hashes(words)[is_shared], pair_of[is_shared], uses[is_shared]

    order = np.lexsort((_mixed(words, own[pair_of]), pair_of))
    grouped, first = np.unique(pair_of[order], return_index=True)
    drawn = order[first]
    groups = -(-uses[drawn] // CONCEPTS_IN_A_GROUP)
    group = _mixed(words[drawn], own[grouped] % groups)
    keys = own.copy()
    keys[grouped] = group & ~OWN_BITS | own[grouped] & OWN_BITS
    return keys


def _uses(words: pa.Array, names: pa.ChunkedArray) -> Integers:
    counts = pc.value_counts(pc.list_flatten(pc.split_pattern_regex(pc.utf8_lower(names), r"\W+")))
    return (
        counts.field("counts")
        .take(pc.index_in(words, counts.field("values")))
        .fill_null(0)
        .to_numpy()
    )


def _mixed(hash: Integers, other: Integers) -> Integers:
    """A hash of both, which is never negative."""
    return ((hash ^ other).astype(np.uint64) * _MIXER >> np.uint64(1)).astype(np.int64)
