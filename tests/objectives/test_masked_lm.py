import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

from keblm_ray.model.fused import BACKBONE
from keblm_ray.objectives.texts import mask_tokens
from keblm_ray.runs.stage import Progress
from keblm_ray.train.learners import make_learner
from tests.ontology import WORDS
from tests.project import CPU, infer, whole_batches


@pytest.fixture(scope="module")
def stage(shared_project):
    return shared_project().stage("descriptions", "adapters.descriptions.dropout=0")


def test_loss_and_score_are_the_published_models(stage):
    parts = whole_batches(stage, 0, 2)
    published = AutoModelForMaskedLM.from_pretrained(stage.backbone.name)

    def published_loss(*batches):
        ids, labels = [], []
        for batch in batches:
            targets = np.full(len(batch.ids), -100)
            targets[batch.rows] = batch.labels
            ids += torch.tensor(batch.ids).split([*batch.lengths])
            labels += torch.tensor(targets).split([*batch.lengths])
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return published(ids, attention_mask=ids != 0, labels=labels).loss.item()

    learner = make_learner(stage, CPU)
    loss = stage.objective.loss(infer(learner, BACKBONE), learner.fused.head, parts[0].batch)
    assert loss.item() == pytest.approx(published_loss(parts[0].batch))
    unequal = [parts[0].batch, parts[1].batch.split(np.array([0, 3]))[0]]
    score = learner.before({"descriptions": unequal}, Progress(started=0))["description_loss"]
    assert score == pytest.approx(published_loss(*unequal))


@pytest.mark.parametrize("seed", range(5))
def test_masks_follow_berts_recipe(stage, seed):
    rng, tokenizer = np.random.default_rng(seed), stage.backbone.tokenizer
    plain = tokenizer([" ".join(rng.choice(WORDS, n)) for n in rng.integers(7, 45, 3000)], 64)
    masked = mask_tokens(plain, 0.15, tokenizer, rng)

    assert np.array_equal(masked.labels, plain.ids[masked.rows])
    assert np.array_equal(np.delete(masked.ids, masked.rows), np.delete(plain.ids, masked.rows))
    assert not np.isin(masked.labels, tokenizer.special_ids).any()
    assert len(masked.rows) / (plain.lengths - 2).sum() == pytest.approx(0.15, abs=0.003)
    shown = masked.ids[masked.rows]
    assert np.mean(shown == tokenizer.mask_id) == pytest.approx(0.8, abs=0.015)
    assert np.mean(shown == masked.labels) == pytest.approx(0.1, abs=0.015)
    assert set(shown) & set(tokenizer.special_ids) == {tokenizer.mask_id}
    place = (plain.positions - 0.5) / np.repeat(plain.lengths - 2, plain.lengths)
    assert place[masked.rows].mean() == pytest.approx(0.5, abs=0.015)


def test_every_text_has_something_to_predict(stage):
    tokenizer = stage.backbone.tokenizer
    masked = mask_tokens(
        tokenizer(["eye", "", "big eye"], 8), 0.15, tokenizer, np.random.default_rng(0)
    )
    assert masked.rows_per_text.tolist() == [1, 1, 1]


def test_a_description_starts_with_its_concepts_name(stage):
    store = stage.store
    examples = store.train(np.arange(store.counts().train)), store.held_out()
    texts = [text for table in examples for text in table["text"].to_pylist()]
    assert len(texts) == 144
    assert "Enlarged renal: The kidney is big." in texts
