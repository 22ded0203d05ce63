"""Joint batches, and their loss against transformers' own pretraining models."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from keblm_ray.data.batches import make_steps, new_tokens
from keblm_ray.errors import InputError
from keblm_ray.model.batch import Batch
from keblm_ray.objectives.joint import Joint, Kind, with_pair_rows
from keblm_ray.train.learners import make_learner
from tests.backbones import VOCABULARY
from tests.project import CPU, JOINT, whole_batches


def texts_of(batch, kind):
    texts = batch.split(np.arange(len(batch.lengths) + 1))
    return [text for text in texts if text.kinds[0] == kind]


def stock_loss(learner, batch):
    """4·masked LM + pairs + triples, each from a padded pass of the library's model."""

    def padded(rows, filler=0):
        rows = [torch.tensor(row, dtype=torch.int64) for row in rows]
        return pad_sequence(rows, batch_first=True, padding_value=filler)

    def inputs(texts):
        ids, segments = padded(t.ids for t in texts), padded(t.segments for t in texts)
        real = padded(np.ones_like(t.ids) for t in texts)
        return {"input_ids": ids, "token_type_ids": segments, "attention_mask": real}

    pairs, triples = texts_of(batch, Kind.PAIRS), texts_of(batch, Kind.TRIPLES)
    words, classes = learner.fused.model(**inputs(pairs), return_dict=False)
    targets = torch.full(words.shape[:2], -100)
    for row, text in zip(targets, pairs, strict=True):
        row[text.rows[1:]] = torch.tensor(text.labels[1:])
    first_tokens = learner.fused.model.base_model(**inputs(triples)).last_hidden_state[:, 0]
    return (
        4 * cross_entropy(words.flatten(0, 1), targets.flatten())
        + cross_entropy(classes, torch.tensor([text.labels[0] for text in pairs]))
        + cross_entropy(
            learner.fused.head.triples(first_tokens), padded(t.labels for t in triples)[:, 0]
        )
    )


@pytest.mark.parametrize("model_type", ["bert", "albert"])
@pytest.mark.parametrize(("parts", "recompute"), [(1, False), (14, False), (2, True)])
def test_the_loss_is_the_papers_however_a_batch_is_split(
    shared_project, model_type, parts, recompute
):
    setting = f"joint.activation_checkpointing={recompute}"
    stage = shared_project(model_type).stage("joint", JOINT, setting)
    learner, [step] = make_learner(stage, CPU), make_steps(stage, 3, 4)
    learner.fused.double()
    ours = sum(learner.loss(part) * part.share for part in step.split(parts))
    outcomes = [
        [loss, *torch.autograd.grad(loss, list(learner.weights.values()))]
        for loss in (ours, stock_loss(learner, step.batch))
    ]
    torch.testing.assert_close(*outcomes, rtol=1e-9, atol=1e-11)
    assert len(learner.weights) == len(list(learner.fused.model.parameters())) + 2


def test_each_half_of_a_batch_has_text_and_triples_as_four_to_three(shared_project):
    stage = shared_project().stage("joint", JOINT, "joint.batch_size=28")
    for step in make_steps(stage, 0, 5):
        for half in step.split(2):
            assert [len(texts_of(half.batch, kind)) for kind in Kind] == [0, 8, 6]
        assert sum(text.labels[0] for text in texts_of(step.batch, Kind.TRIPLES)) == 6


def test_an_epoch_is_a_pass_over_the_passages():
    assert Joint(batch_size=32, epochs=2).total_steps(1800) == 200
    assert Joint(batch_size=32, epochs=2, knowledge=[]).total_steps(1600) == 100


def test_adams_schedule_begins_after_sgd():
    joint = Joint(lr=4, sgd_steps=2, sgd_lr=9, warmup=0.34)
    assert [joint.update_at(step, 8).lr for step in range(8)] == [9, 9, 2, 4, 4, 3, 2, 1]
    assert [joint.update_at(step, 8)[1:] for step in (1, 2)] == [("sgd", 1), ("adamw", 0)]


def test_a_triple_has_its_relations_token_and_a_note_cannot_spell_it(project):
    notes = [f"{number},The eye [relation: is a] big {number}." for number in range(40)]
    (project.folder / "notes.csv").write_text("\n".join(["doc_id,text", *notes]))
    source = "sources.notes={format: table, path: notes.csv}", "joint.text=[notes]"
    stage = project.stage("joint", JOINT, *source)
    tokens = new_tokens(stage)
    assert tokens == {each: f"[relation: {each}]" for each in ("has phenotype", "is a")}

    spelt = [*VOCABULARY, *tokens.values()]
    [part] = whole_batches(stage, 0, 1)
    assert max(text.ids.max() for text in texts_of(part.batch, Kind.PAIRS)) < len(VOCABULARY)
    lookup = stage.datasets[1].store.lookup()
    true = stage.datasets[1].store.train(np.arange(200))
    batch = stage.datasets[1].objective.tokenize(true, lookup, stage.backbone.tokenizer)
    words = " ".join(spelt[id] for id in batch.ids)
    assert "[CLS] enlarged renal [relation: is a] renal [SEP]" in words
    assert words.count("[relation: ") == 200


def test_a_held_out_document_gives_training_no_passage(project):
    """Each document repeats a number of its own."""
    notes = [f"{number},{f'The eye {number} is big. ' * 30}" for number in range(40)]
    (project.folder / "notes.csv").write_text("\n".join(["doc_id,text", *notes]))
    source = "sources.notes={format: table, path: notes.csv}", "joint.text=[notes]"
    store = project.stage("joint", JOINT, *source).store
    held, train = (
        [text.split()[2] for text in table["text"].to_pylist()]
        for table in (store.held_out(), store.train(np.arange(store.counts().train)))
    )
    assert held
    assert sorted(map(int, [*held, *set(train)])) == list(range(40))


def test_a_wordless_pair_keeps_its_class():
    masked = Batch(np.arange(7), np.array([3, 4]), np.array([0, 4, 5]), np.array([20, 21, 22]))
    batch = with_pair_rows(masked, np.array([1, 0]))
    assert (batch.rows.tolist(), batch.labels.tolist()) == ([0, 3, 4, 5], [1, 0, 21, 22])
    assert batch.kinds.tolist() == [Kind.PAIRS, Kind.PAIRS, Kind.WORDS, Kind.WORDS]


def test_too_many_relations_are_refused(project, monkeypatch):
    monkeypatch.setattr("keblm_ray.objectives.joint.MAX_RELATIONS", 1)
    with pytest.raises(InputError, match=r"joint\.knowledge: it has over 1 different relations"):
        project.prepared(JOINT)
