import re

import pytest
import torch
from adapters import AdapterSetup
from adapters.composition import Fuse

from keblm_ray.data.batches import held_out_batches
from keblm_ray.model.backbone import ARCHITECTURES
from keblm_ray.model.fused import BACKBONE
from keblm_ray.runs.stage import Progress
from keblm_ray.train.learners import make_learner
from tests.project import CPU, scramble, whole_batches


def test_consolidation_adds_the_librarys_regulariser(shared_project):
    stage = shared_project().stage("consolidate", "consolidate.dropout=0")
    learner = scramble(make_learner(stage, CPU))
    [part] = whole_batches(stage, 0, 1)
    penalty = learner.fused.model.base_model.get_fusion_regularization_loss()
    masked_lm = stage.objective.loss(learner.fused, learner.fused.head, part.batch)
    assert penalty > 0.1
    torch.testing.assert_close(learner.loss(part), masked_lm + penalty)


def test_replay_matches_the_adapter_alone_over_real_tokens(shared_project):
    stage = shared_project().stage("consolidate", "consolidate.dropout=0")
    learner = scramble(make_learner(stage, CPU))
    part = whole_batches(stage, 0, 4)[3]
    texts = torch.tensor(part.batch.ids).split([*part.batch.lengths])

    def hidden(setup):
        with AdapterSetup(setup):
            return torch.cat(
                [learner.fused.model.bert(ids[None]).last_hidden_state[0] for ids in texts]
            )

    error = (hidden(Fuse(*learner.fused.adapters)) - hidden("relations")).square().mean()
    penalty = learner.fused.model.base_model.get_fusion_regularization_loss()
    torch.testing.assert_close(learner.loss(part), 10 * error + penalty)


def test_the_teacher_has_no_dropout_and_no_gradients(shared_project, monkeypatch):
    stage = shared_project().stage("consolidate", "consolidate.dropout=0.5")
    learner, seen = make_learner(stage, CPU), []
    loss = "keblm_ray.objectives.consolidation.distillation_loss"
    monkeypatch.setattr(loss, lambda *states, weight: seen.append(states) or 0)
    for part in whole_batches(stage, 1, 2) * 2:
        learner.loss(part)
    (fused, teacher), (fused_again, teacher_again) = seen
    assert torch.equal(teacher, teacher_again)
    assert not teacher.requires_grad
    assert not torch.equal(fused, fused_again)


@pytest.mark.parametrize("model_type", ["deberta-v2", "distilbert", "electra"])
@pytest.mark.parametrize("name", ["descriptions", "consolidate"])
def test_other_architectures_train_the_right_weights(shared_project, model_type, name):
    stage = shared_project(model_type).stage(name)
    learner = scramble(make_learner(stage, CPU))
    assert bool(learner.fused.layers) == (model_type != "deberta-v2")
    sum(map(learner.loss, whole_batches(stage, 0, 2))).backward()

    head = "|".join(ARCHITECTURES[model_type].masked_lm_head)
    allowed = (
        r".*\.adapters\.descriptions\." if name == "descriptions" else rf".*fusion|head\.({head})"
    )
    for key, weight in learner.weights.items():
        assert re.match(allowed, key)
        assert weight.grad.any()


def test_the_backbones_ranking_of_triples_comes_from_a_head_that_was_fitted(project, monkeypatch):
    """This backbone tells whether a triple is true, along a direction that a head has to find."""
    stage = project.stage("relations")
    learner, generator = make_learner(stage, CPU), torch.Generator().manual_seed(0)
    direction = -learner.fused.head.weight.detach()[0].sign()  # Against the random head.

    def backbone(batch, route):
        assert route == BACKBONE
        texts_each = 16 if len(batch.rows) != 16 * 4 else 4
        is_true = (torch.arange(len(batch.rows)) % texts_each == 0)[:, None]
        return is_true * direction + 0.1 * torch.randn(
            len(is_true), len(direction), generator=generator
        )

    monkeypatch.setattr(learner.fused, "forward", backbone)
    held_out, done = held_out_batches(stage), Progress(started=0, step=60, tokens=30_000)
    assert learner.before(held_out, done)["relation_mrr"] > 0.95
    assert learner._scores(stage, BACKBONE, learner.fused.head, held_out)["relation_mrr"] < 0.1
