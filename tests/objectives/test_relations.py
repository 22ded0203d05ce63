import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import label_ranking_average_precision_score

from keblm_ray.objectives.losses import margin_loss
from keblm_ray.objectives.relations import RelationsMargin, reciprocal_ranks
from keblm_ray.objectives.triples import Graph
from tests.objectives.partitions import examples_of


def graph_of(concepts, triples):
    examples, lookup = examples_of(RelationsMargin(), concepts, triples=triples)
    return Graph(**lookup), pa.concat_tables([examples.train, examples.held_out])


def test_loss_is_torchs_margin_ranking_loss():
    torch.manual_seed(0)
    true, false = torch.randn(16, 1), torch.randn(16, 8)
    ones = torch.ones_like(false)
    expected = torch.nn.functional.margin_ranking_loss(true.expand(-1, 8), false, ones, margin=0.7)
    torch.testing.assert_close(margin_loss(true, false, ones, 0.7), expected)

    unusable = (
        torch.cat([false, torch.full((16, 3), 9.0)], 1),
        torch.cat([ones, 0 * ones[:, :3]], 1),
    )
    torch.testing.assert_close(margin_loss(true, *unusable, 0.7), expected)


def test_mrr_is_scikit_learns():
    scores = torch.randn(50, 16, generator=torch.Generator().manual_seed(0))
    expected = label_ranking_average_precision_score(np.eye(16)[[0] * 50], scores)
    ranks = reciprocal_ranks(scores[:, :1], scores[:, 1:], torch.ones(50, 15))
    assert ranks.mean().item() == pytest.approx(expected)


def test_constant_scores_rank_in_the_middle():
    assert reciprocal_ranks(torch.zeros(1, 1), torch.zeros(1, 6), torch.ones(1, 6)) == 1 / 4


@pytest.mark.parametrize("seed", range(10))
def test_negatives_are_false_and_keep_their_types(seed):
    rng = np.random.default_rng(seed)
    kinds = [[], ["drug"], ["drug", "ion"], ["protein"]]
    types = {f"kb/c{i}": kinds[rng.integers(4)] for i in range(40)}
    true = {(h, r, t) for h, t in rng.choice(list(types), (300, 2)) for r in rng.choice([*"xy"], 1)}
    graph, triples = graph_of([(id, id, kind) for id, kind in types.items()], true)
    assert {tuple(text.split()) for text in graph.words(triples)} == true

    corrupted, failed = graph.corrupt(triples, np.ones(len(triples), bool), rng)
    assert not failed.any()
    heads_changed = 0
    for before, after in zip(graph.words(triples), graph.words(corrupted), strict=True):
        (h, r, t), (new_h, new_r, new_t) = before.split(), after.split()
        assert not {(new_h, new_r, new_t), (new_t, new_r, new_h)} & true
        assert (types[new_h], new_r, types[new_t]) == (types[h], r, types[t])
        assert (new_h != h) + (new_t != t) == 1
        heads_changed += new_h != h
    assert 0.35 < heads_changed / len(true) < 0.65


def test_a_negative_that_cannot_be_false_is_marked():
    graph, triples = graph_of([("a", "a", ["drug"]), ("b", "b", ["ion"])], [("a", "binds", "b")])
    _, failed = graph.corrupt(
        triples.take([0, 0]), np.array([False, True]), np.random.default_rng(0)
    )
    assert failed.tolist() == [False, True]


def test_a_held_out_pair_is_not_trained_on_in_any_wording():
    """Not as its inverse, under another relation, or under another id with the same name."""
    concepts = [(f"{db}:{i}", f"{name}{i}", []) for i in range(30) for db, name in ("Ad", "BD")]
    triples = [
        triple
        for i in range(30)
        for j in range(i)
        for triple in [
            (f"A:{i}", "causes", f"A:{j}"),
            (f"A:{j}", "follows", f"A:{i}"),
            (f"B:{i}", "causes", f"B:{j}"),
        ]
    ]
    objective = RelationsMargin()
    examples, lookup = examples_of(objective, concepts, triples=[*triples, ("A:0", "is", "other")])

    def pairs(part):
        return {frozenset(t.lower().split()[::2]) for t in objective.texts(part, lookup)}

    assert len(pairs(examples.held_out)) > 10
    assert not pairs(examples.held_out) & pairs(examples.train)
    assert len(examples.train) + len(examples.held_out) == 3 * 435
    assert examples.tally.dropped == {"a concept has no name": 1}
