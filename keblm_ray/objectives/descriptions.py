"""Teaches what a knowledge base says about each concept, or what its triples let us say."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from keblm_ray.config.training import Count, Length
from keblm_ray.linking.normalization import normalize_name
from keblm_ray.model.batch import Integers, places_in
from keblm_ray.objectives.base import Examples, Partition
from keblm_ray.objectives.losses import Loss, MaskedLMLoss
from keblm_ray.objectives.texts import PAIRS, MaskedTextObjective, PairObjective
from keblm_ray.objectives.triples import pair_keys
from keblm_ray.sources.tables import Tally, drop_duplicates
from keblm_ray.store import hashes

PARENT_RELATIONS = ("is a", "is a child of", "is narrower than")
"""The tail of these relations is the more general concept."""
UNKNOWN = "something"
GOLDEN_SECTION = (5**0.5 - 1) / 2


class DescriptionsInfoNCE(PairObjective):
    """Gives a definition and its concept's name close vectors."""

    table = "descriptions"
    metric = "description_loss"

    objective: Literal["descriptions"] = "descriptions"
    """A description's first sentence and its concept's name are a pair. Where a source has no
    names, the description's two halves are."""

    def examples(self, partition: Partition) -> Examples:
        rows = partition.tables["descriptions"]
        names = partition.concepts.find(rows["concept_id"])["name"].to_pylist()
        pairs = map(_pair, rows["text"].to_pylist(), names)
        records = [dict(zip(PAIRS.names, pair, strict=True)) for pair in pairs]
        table = pa.Table.from_pylist(records, PAIRS)
        held = self.hold_out(rows["concept_id"], partition, "concepts")
        return Examples(table.filter(~held), table.filter(held))


def _pair(text: str, name: str | None) -> tuple[str, str, str, str]:
    if name:
        sentence = re.split(r"(?<=[a-z]{3})\. ", text, maxsplit=1)[0]
        name = normalize_name(name)
        return normalize_name(sentence), name, name, name
    words = normalize_name(text).split()
    first, second = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
    return first, second, second, second


class DescriptionsMaskedLM(MaskedTextObjective):
    """Predicts the masked words of "name: definition"."""

    table = "descriptions"
    metric = "description_loss"
    loss_keys = frozenset({"mask_share"})

    objective: Literal["descriptions"] = "descriptions"
    """The adapter learns definitions by masked language modelling."""
    batch_size: Count = 64
    max_length: Length = 128
    per_concept: Annotated[Count, Field(le=10_000)] | None = None
    """Generate descriptions from triples until each concept has this many. A source then needs
    only `triples`."""

    @property
    def loss(self) -> Loss:
        # The head is frozen, so that what is learned goes into the adapter.
        return MaskedLMLoss(self.mask_share, trains_head=False, compile=bool(self.compile))

    @property
    def accepts(self) -> tuple[str, ...]:
        return ("descriptions", "triples") if self.per_concept else ("descriptions",)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.accepts, "names") if self.per_concept else self.accepts

    @property
    def bytes_per_concept(self) -> int:
        return 150 * (self.per_concept or 0)

    def examples(self, partition: Partition) -> Examples:
        rows, tally = partition.tables["descriptions"], Tally()
        names = partition.concepts.find(rows["concept_id"])["name"]
        # Without the name in the text, the adapter could not tie the two together.
        texts = pc.binary_join_element_wise(names, rows["text"], ": ", null_handling="skip")
        examples = pa.table({"concept_id": rows["concept_id"], "text": texts})
        if self.per_concept:
            generated = self._generated(partition, self.per_concept, tally)
            examples = pa.concat_tables([examples, generated.select(examples.column_names)])
        held = self.hold_out(examples["concept_id"], partition, "concepts")
        return Examples(examples.filter(~held), examples.filter(held), tally)

    def _generated(self, partition: Partition, per_concept: int, tally: Tally) -> pa.Table:
        """Generates descriptions, from no triple or synonym that another adapter is scored on."""
        triples, concepts = partition.tables["triples"], partition.concepts
        heads, tails = (concepts.find(triples[end])["name"] for end in ("head_id", "tail_id"))
        columns = triples["head_id"], triples["relation"], tails, pair_keys(heads, tails)
        facts = pa.table(list(columns), ["concept_id", "relation", "tail", "pair"])
        facts = tally.keep(
            facts, facts["pair"].is_valid(), "a triple's concept has no name", suspicious=True
        )
        is_held = self.held_out.may_choose(facts["pair"])
        facts = tally.keep(facts, ~is_held, "a triple that relations may hold out")

        names = partition.tables["names"]
        is_preferred = pc.equal(names["name"], concepts.find(names["concept_id"])["name"])
        is_held = self.held_out.may_choose(names["concept_id"]) & ~is_preferred.to_numpy()
        names = tally.keep(names, ~is_held, "a name that synonyms may hold out")

        ids = facts["concept_id"].unique()
        written = pc.index_in(partition.tables["descriptions"]["concept_id"], ids).drop_null()
        wanted = per_concept - np.bincount(written.to_numpy(), minlength=len(ids))
        return generate_descriptions(ids, concepts.find(ids)["types"], wanted, names, facts)


def generate_descriptions(
    ids: pa.Array, types: pa.ChunkedArray, wanted: Integers, names: pa.Table, facts: pa.Table
) -> pa.Table:
    """Words up to `wanted` distinct descriptions of each of `ids` from triples, as BioLORD does.

        a name of the concept: a more general concept which RELATION a related concept
        renal cyst: kidney anomaly which is a finding of nephronophthisis

    A concept has names × triples × general concepts of these. They are numbered, and a sample of
    the numbers is worded, so a concept with a million of them never has them listed. `facts` has
    `concept_id`, `relation` and the related concept's name in `tail`. The result has rows of
    `names`, with a `text`.
    """
    names = names.append_column("lower", pc.utf8_lower(names["name"]))
    groups = (
        _RowsByConcept.of(facts, ids, ["relation", "tail"]),
        _RowsByConcept.of(names, ids, ["lower"]),
        _RowsByConcept.of(_hypernyms(ids, types, facts), ids, ["general"]),
    )
    possible = np.prod([group.count for group in groups], axis=0)
    concept, numbers = _sample(possible, wanted, hashes(ids))
    fact, numbers = groups[0].pick(concept, numbers)
    name, numbers = groups[1].pick(concept, numbers)
    general = groups[2].pick(concept, numbers)[0]["general"]

    general = pc.if_else(pc.equal(general, fact["tail"]), UNKNOWN, general)  # Not "X which is a X".
    words = pc.binary_join_element_wise(general, "which", fact["relation"], fact["tail"], " ")
    return name.append_column("text", pc.binary_join_element_wise(name["name"], words, ": "))


@dataclass(frozen=True)
class _RowsByConcept:
    """Holds a table in which each concept has `count` rows together, from `start`."""

    rows: pa.Table
    start: Integers
    count: Integers

    @classmethod
    def of(cls, table: pa.Table, ids: pa.Array, distinct: list[str]) -> Self:
        table = drop_duplicates(table, ["concept_id", *distinct])
        concept = pc.index_in(table["concept_id"], ids).fill_null(len(ids)).to_numpy()
        count = np.bincount(concept, minlength=len(ids) + 1)[:-1]
        return cls(table.take(np.argsort(concept, kind="stable")), np.cumsum(count) - count, count)

    def pick(self, concept: Integers, numbers: Integers) -> tuple[pa.Table, Integers]:
        """Returns the rows that the numbers' lowest digits name, and the remaining digits."""
        rest, digits = np.divmod(numbers, self.count[concept])
        return self.rows.take(self.start[concept] + digits), rest


def _hypernyms(ids: pa.Array, types: pa.ChunkedArray, facts: pa.Table) -> pa.Table:
    """Returns each concept's parents and types, or else a word that fits anything."""
    columns = ["concept_id", "general"]
    parents = facts.filter(pc.is_in(facts["relation"], pa.array(PARENT_RELATIONS)))
    words = pc.utf8_lower(pc.replace_substring(pc.list_flatten(types), "_", " "))
    typed = pa.table([ids.take(pc.list_parent_indices(types)), words], columns)
    known = pa.concat_tables([pa.table([parents["concept_id"], parents["tail"]], columns), typed])
    rest = ids.filter(pc.invert(pc.is_in(ids, known["concept_id"])))
    return pa.concat_tables([known, pa.table([rest, pa.repeat(UNKNOWN, len(rest))], columns)])


def _sample(possible: Integers, wanted: Integers, seeds: Integers) -> tuple[Integers, Integers]:
    """Draws distinct numbers below `possible` for each concept, and returns (concept, number).

    A stride that shares no factor with the range visits no number twice, and one near the golden
    section spreads the visits evenly.
    """
    size = np.maximum(possible, 1)
    stride = np.maximum(1, (GOLDEN_SECTION * size).astype(np.int64))
    while (shares := np.gcd(stride, size) > 1).any():
        stride[shares] += 1
    counts = np.clip(wanted, 0, possible)
    concept = np.repeat(np.arange(len(counts)), counts)
    return concept, ((seeds % size)[concept] + places_in(counts) * stride[concept]) % size[concept]
