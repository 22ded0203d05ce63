from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from keblm_ray.data.batches import held_out_batches
from keblm_ray.objectives.triples import Triples, falsify
from tests.objectives.partitions import examples_of

ADDED = "adapters.triples={objective: triples, batch_size: 16, held_out: {share: 0.2}}"


def negatives_of(types, true, rng):
    """Each true triple with its negative, or with None."""
    objective = Triples()
    concepts = [(id, id, kind) for id, kind in types.items()]
    examples, lookup = examples_of(objective, concepts, triples=true)
    triples = pa.concat_tables([examples.train, examples.held_out])
    false, is_false = falsify(triples, lookup, rng)
    before, after = (
        [tuple(t.split()) for t in objective.texts(x, lookup)] for x in (triples, false)
    )
    assert [one != other for one, other in zip(before, after, strict=True)] == is_false.tolist()
    return {one: other if one != other else None for one, other in zip(before, after, strict=True)}


@pytest.mark.parametrize("seed", range(10))
def test_both_concepts_change_and_keep_their_types_or_else_their_slot(seed):
    rng = np.random.default_rng(seed)
    kinds = [[], [], ["drug"], ["drug", "ion"]]
    types = {f"{'ab'[i % 2]}/c{i}": kinds[rng.integers(4)] for i in range(200)}
    true = {(h, rng.choice([*"xy"]), t) for h, t in rng.choice(list(types), (200, 2))}
    seen = defaultdict(set)
    for head, relation, tail in true:
        seen[relation, 0].add(head)
        seen[relation, 2].add(tail)

    negatives, unseen = negatives_of(types, true, rng), 0
    assert set(negatives) == true
    for triple, negative in negatives.items():
        assert negative[1] == triple[1]
        assert not {negative, negative[::-1]} & true
        for end in (0, 2):
            old, new = triple[end], negative[end]
            assert new != old
            assert types[new] == types[old]
            if types[old]:
                unseen += new not in seen[triple[1], end]
            else:
                assert new in seen[triple[1], end]
                assert new[0] == old[0]
    assert unseen > 50


def test_a_concept_that_is_alone_stays_and_a_full_graph_has_no_negative():
    types = {"a": ["drug"], "b": ["drug"], "k": ["ion"]}
    rng = np.random.default_rng(0)
    assert negatives_of(types, [("a", "x", "k"), ("a", "y", "k"), ("b", "y", "k")], rng) == {
        ("a", "x", "k"): ("b", "x", "k"),
        ("a", "y", "k"): None,
        ("b", "y", "k"): None,
    }


def test_the_score_is_balanced_accuracy(shared_project):
    stage = shared_project().stage("triples", ADDED)
    batch, *_ = held_out_batches(stage)["triples"]
    assert batch.labels.tolist() == [1, 0] * (len(batch.labels) // 2)
    batch.labels[1] = 1  # As if the first triple had no negative.
    logits = torch.randn(len(batch.labels), 2, generator=torch.Generator().manual_seed(0))
    expected = balanced_accuracy_score(batch.labels[2:], logits[2:].argmax(1))
    score = stage.objective.score(lambda _: logits, torch.nn.Identity(), [batch])
    assert score == pytest.approx(expected)


def test_adding_it_to_a_finished_run_leaves_the_other_adapters(project):
    assert all(stage.is_done for stage in project.finished().stages)
    left = [stage.name for stage in project.plan(ADDED).stages if not stage.is_done]
    assert left == ["triples", "consolidate"]
