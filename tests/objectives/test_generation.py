import itertools
import random
from collections import Counter

import pytest

from keblm_ray.objectives.descriptions import DescriptionsMaskedLM
from tests.objectives.partitions import examples_of

NOTHING = {"share": 1e-9}


def texts(per_concept, concepts, **rows):
    examples, _ = examples_of(
        DescriptionsMaskedLM(per_concept=per_concept, held_out=NOTHING), concepts, **rows
    )
    return [
        (r["concept_id"], r["text"])
        for t in (examples.train, examples.held_out)
        for r in t.to_pylist()
    ]


def test_the_wording():
    concepts = [("a", "Renal cyst", []), ("b", "Cyst", ["Body_Part"]), ("c", "Kidney", [])]
    names = [(id, name) for id, name, _ in concepts] + [("a", "Kidney sac"), ("a", "KIDNEY SAC")]
    triples = [("a", "is a", "b"), ("a", "lies in", "c"), ("b", "harms", "c"), ("c", "has", "a")]
    made = texts(
        9,
        concepts,
        names=names,
        triples=[*triples, ("a", "is a", "nameless")],
        descriptions=[("a", "A sac.")],
    )
    assert sorted(text for _, text in made) == [
        "Cyst: body part which harms Kidney",
        "Kidney sac: Cyst which lies in Kidney",
        "Kidney sac: something which is a Cyst",
        "Kidney: something which has Renal cyst",
        "Renal cyst: A sac.",
        "Renal cyst: Cyst which lies in Kidney",
        "Renal cyst: something which is a Cyst",
    ]


@pytest.mark.parametrize("seed", range(15))
def test_a_concept_gets_its_number_of_distinct_descriptions_or_all_it_has(seed):
    rng, per_concept = random.Random(seed), 1 + 3 * seed
    ids = [f"c{n}" for n in range(20)]
    types = {id: rng.sample(["x", "y", "z"], rng.randint(1, 3)) for id in ids}
    names = {id: [id, *(f"{id}-{n}" for n in range(rng.randrange(4)))] for id in ids}
    tails = {id: rng.sample(ids, rng.randrange(9)) for id in ids}
    written = {id: [f"Text {n}." for n in range(rng.randrange(3))] for id in ids}
    made = texts(
        per_concept,
        [(id, id, types[id]) for id in ids],
        names=[(id, name) for id in ids for name in names[id]],
        triples=[(id, "binds", tail) for id in ids for tail in tails[id]],
        descriptions=[(id, text) for id in ids for text in written[id]],
    )
    assert len(set(made)) == len(made)
    for id in ids:
        combinations = itertools.product(names[id], types[id], tails[id])
        possible = {f"{name}: {type} which binds {tail}" for name, type, tail in combinations}
        own = {text for of, text in made if of == id} - {f"{id}: {text}" for text in written[id]}
        assert own <= possible
        assert len(own) == min(len(possible), max(0, per_concept - len(written[id])))


def test_a_hubs_descriptions_are_spread_over_its_names_and_triples():
    """There are 40 million, too many to list."""
    concepts = [(f"c{n}", f"c{n}", []) for n in range(20_001)]
    names = [("c0", f"n{n}") for n in range(2000)]
    made = texts(50, concepts, names=names, triples=[("c0", "has", id) for id, *_ in concepts[1:]])
    for word in (0, -1):
        assert len(Counter(text.split()[word] for _, text in made)) > 45
