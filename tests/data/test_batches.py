from collections import Counter

import numpy as np
import pytest

from keblm_ray.data.batches import held_out_batches, make_steps

STAGES = ["descriptions", "relations", "synonyms", "consolidate"]


def texts_of(batch, masked=False):
    ids = batch.ids.copy()
    if masked:
        ids[batch.rows] = batch.labels
    return [tuple(text) for text in np.split(ids, batch.offsets[1:-1])]


def as_lists(batch):
    return [array.tolist() for array in (batch.ids, batch.lengths, batch.rows, batch.labels)]


def held_out_texts(stage):
    """All that the stage's metric asks about, tokenized."""
    store, tokenizer = stage.store, stage.backbone.tokenizer
    held = store.held_out()
    if stage.name == "synonyms":
        texts = held["name"].to_pylist() + held["preferred"].to_pylist()
    else:
        texts = stage.objective.texts(held, store.lookup())
    assert len(texts) > 15
    return set(texts_of(tokenizer(texts, 512)))


def test_held_out_examples_stay_out_of_training(shared_project):
    """In several epochs of any stage: not as an example, a negative or a replayed text."""
    plan = shared_project().prepared()
    forbidden = set().union(*map(held_out_texts, plan.stages))
    for stage in plan.stages:
        seen = set()
        for step in make_steps(stage, 0, 150):
            masked = stage.name in ("descriptions", "consolidate") and step.teacher is None
            seen.update(texts_of(step.batch, masked))
        assert len(seen) >= 100
        assert not seen & forbidden


def test_descriptions_and_synonyms_hold_out_the_same_concepts(shared_project):
    descriptions, synonyms = (
        set(shared_project().stage(name).store.held_out()["concept_id"].to_pylist())
        for name in ("descriptions", "synonyms")
    )
    assert descriptions == synonyms


def test_an_epoch_has_each_document_once_between_the_replays(shared_project):
    stage = shared_project().stage("consolidate", "consolidate.batch_size=1")
    documents = stage.store.counts().train
    steps = [step for start in range(4 * documents) for step in make_steps(stage, start, start + 1)]
    read = [step.batch for step in steps if step.teacher is None]
    visits = Counter(text for batch in read for text in texts_of(batch, masked=True))
    assert list(visits.values()) == [2] * documents
    assert len({tuple(batch.ids) for batch in read}) > 1.8 * documents  # Masks are drawn afresh.


def test_replay_reads_an_adapters_own_texts_unmasked(shared_project):
    stage = shared_project().stage("consolidate", "consolidate.replay_batch_size=40")
    replays = [step for step in make_steps(stage, 0, 6) if step.teacher is not None]
    for step, adapter in zip(replays, stage.adapters, strict=True):
        store = adapter.store
        own = adapter.objective.texts(store.train(np.arange(store.counts().train)), store.lookup())
        assert set(texts_of(step.batch)) <= set(texts_of(stage.backbone.tokenizer(own, 512)))
        assert step.examples == 40
        assert len(step.batch.rows) == len(step.batch.ids)


@pytest.mark.parametrize("name", STAGES)
def test_a_step_is_the_same_wherever_a_task_starts(shared_project, name):
    stage = shared_project().stage(name)
    whole = [as_lists(step.batch) for step in make_steps(stage, 0, 30)]
    assert [as_lists(step.batch) for step in make_steps(stage, 13, 30)] == whole[13:]
    [reseeded] = make_steps(shared_project().stage(name, "seed=1"), 0, 1)
    assert as_lists(reseeded.batch) != whole[0]


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("count", [1, 2, 5, 16])
def test_parts_make_up_the_step(shared_project, name, count):
    for step in make_steps(shared_project().stage(name), 0, 2):
        parts = step.split(count)
        assert [text for part in parts for text in texts_of(part.batch)] == texts_of(step.batch)
        read = np.concatenate([part.batch.ids[part.batch.rows] for part in parts])
        assert np.array_equal(read, step.batch.ids[step.batch.rows])
        assert np.array_equal(np.concatenate([p.batch.labels for p in parts]), step.batch.labels)
        assert len({len(part.batch.lengths) / part.examples for part in parts}) == 1
        assert sum(part.share for part in parts) == pytest.approx(1)


def test_an_adapter_and_the_fusion_are_scored_on_the_same_batches(shared_project):
    plan = shared_project().prepared()
    fused = held_out_batches(plan.final)
    for adapter in plan.adapters:
        alone = held_out_batches(adapter)[adapter.name]
        assert list(map(as_lists, alone)) == list(map(as_lists, fused[adapter.name]))
