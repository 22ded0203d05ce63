from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from keblm_ray.data.batches import held_out_batches, make_steps
from keblm_ray.objectives.noise import with_noise
from keblm_ray.train.learners import make_learner
from tests.ontology import PARTS, QUALITIES, WORDS
from tests.project import CONTRASTIVE, CPU, whole_batches


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@pytest.mark.parametrize("seed", range(3))
def test_one_text_of_a_pair_gains_words_and_none_loses_any(shared_project, model_type, seed):
    rng, tokenizer = (
        np.random.default_rng(seed),
        shared_project(model_type).plan().backbone.tokenizer,
    )
    meaningful = ["2", "0.5", "her+", "b", "without", "non"]
    words = [*meaningful, "disorder", "syndrome"]
    texts = [" ".join(rng.choice(words, rng.integers(5))) for _ in range(2000)]
    noisy = with_noise(texts, 0.3, tokenizer, rng)

    before, after = ([Counter(text.split()) for text in side] for side in (texts, noisy))
    assert all(old <= new for old, new in zip(before, after, strict=True))
    gains = [new - old for old, new in zip(before, after, strict=True)]
    assert np.mean(list(map(bool, gains))) == pytest.approx(0.3 / 2, abs=0.03)
    assert max(gain.total() for gain in gains) == 2
    is_changed = np.array(texts) != np.array(noisy)
    assert not is_changed.reshape(-1, 2).all(1).any()

    added = set().union(*gains)
    assert added.isdisjoint(meaningful)
    assert "disorder" in added, "the sources' own words are drawn"
    assert added & set(WORDS), "and so are the backbone's"


def test_noise_changes_the_steps_and_neither_the_examples_nor_the_held_out_batches(project):
    noisy, clean = (
        project.stage("synonyms", *CONTRASTIVE, *more)
        for more in ([], ["adapters.synonyms.noise=0"])
    )
    assert noisy.store == clean.store
    assert noisy.fingerprint != clean.fingerprint
    [first], [again], [plain] = (make_steps(stage, 3, 4) for stage in (noisy, noisy, clean))
    assert np.array_equal(first.batch.ids, again.batch.ids)
    assert len(first.batch.ids) > len(plain.batch.ids)

    noisy, clean = (
        held_out_batches(project.stage("descriptions", *CONTRASTIVE, key))["descriptions"]
        for key in ("adapters.descriptions.noise=0.9", "adapters.descriptions.noise=0")
    )
    assert np.array_equal(noisy[0].ids, clean[0].ids)


def test_a_trained_adapter_looks_past_a_tag_and_still_tells_qualities_apart(project):
    names = [f"{quality[0]} {part[0]}" for quality in QUALITIES for part in PARTS]
    tagged = [f"{name} syndrome" for name in names]

    def accuracy(noise):
        keys = {"noise": noise, "batch_size": 32}
        overrides = (f"adapters.synonyms.{key}={value}" for key, value in keys.items())
        stage = project.stage("synonyms", *CONTRASTIVE, *overrides)
        learner = make_learner(stage, CPU)
        optimizer = torch.optim.Adam(learner.weights.values(), 1e-2)
        for part in whole_batches(stage, 0, 150):
            optimizer.zero_grad()
            learner.loss(part).backward()
            optimizer.step()
        with torch.no_grad():
            embed = partial(learner.fused.eval().encoder().embed, pooling="mean", max_length=32)
            nearest = (embed(tagged) @ embed(names).T).argmax(1)
        return np.mean(nearest.numpy() == np.arange(len(names)))

    assert accuracy(noise=0.5) > 0.9
    assert accuracy(noise=0) < 0.6
