import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from keblm_ray.errors import InputError
from keblm_ray.model.huggingface import load_tokenizer
from keblm_ray.model.loader import SavedModel, find_backbone
from keblm_ray.model.weights import trainable
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import Pair
from keblm_ray.tasks.pairs import Pairs, truncate
from tests.ontology import WORDS
from tests.project import CPU, padded
from tests.tasks.corpora import load_task


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_pairs_are_cut_and_framed_as_transformers_does(shared_project, model_type):
    folder, rng = str(shared_project(model_type).folder / "backbone"), random.Random(0)
    ours, theirs = find_backbone(folder).tokenizer, load_tokenizer(folder, None)
    for _ in range(200):
        texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(2)]
        limit = rng.randint(8, 44)
        batch = ours.frame([truncate(*ours.pieces(texts), ours.free_tokens(limit, parts=2))])
        expected = theirs(*texts, truncation=True, max_length=limit, return_token_type_ids=True)
        assert batch.ids.tolist() == expected.input_ids
        assert batch.segments.tolist() == expected.token_type_ids


def test_the_pairs_that_are_cut_are_counted(project):
    with (project.folder / "pairs-dev.tsv").open("a") as file:
        file.write(f"{'kidney ' * 45}\tbig\tyes\n{'kidney ' * 44}\tbig\tYes\n")
    task, backbone = load_task(project.folder, "pairs"), find_backbone(f"{project.folder}/backbone")
    assert "dev: 1 of 26 pairs are cut to 48 tokens." in task.notes(task.read(), backbone.tokenizer)
    assert task.read().labels == ["maybe", "no", "yes"]


def test_a_label_that_never_trains_is_refused(project):
    with (project.folder / "pairs-test.tsv").open("a") as file:
        file.write("kidney\tbig\tperhaps\n")
    with pytest.raises(InputError, match=r"test: the label of pairs-test\.tsv:25 is none"):
        load_task(project.folder, "pairs").read()


@pytest.mark.parametrize("seed", range(10))
def test_macro_f1_is_scikit_learns_when_labels_are_missing(seed):
    gold, predicted = (random.Random(seed + n).choices("abcd", k=5) for n in (0, 100))
    data = TaskData({"dev": [Pair("", "", "", "", label) for label in gold]}, list("abcde"))
    ours = Evaluator(Pairs(format="table"), data, "dev").score(predicted)["macro_f1"]
    assert ours == pytest.approx(f1_score(gold, predicted, average="macro"))


def test_the_whole_model_gets_the_librarys_gradients_step_after_step(project, pretrained):
    task, saved, gradients = (
        load_task(project.folder, "pairs"),
        SavedModel.from_pretrained(pretrained),
        [],
    )
    training_examples = task.training_examples(data := task.read(), saved.backbone.tokenizer)
    for is_stock in (True, False):
        torch.manual_seed(0)
        own = replace(saved, backbone=padded(saved.backbone)) if is_stock else saved
        fused = own.load(task.head(32, data.labels), CPU, for_training=True).double()
        fused.unfreeze()
        fused.set_dropout(0)
        optimizer, model = torch.optim.SGD(trainable(fused).values(), 0.1), fused.train().encoder()
        for batch in task.epoch(0, training_examples[:48], data, model, np.random.default_rng(0)):
            optimizer.zero_grad()
            task.loss(model, batch).backward()
            optimizer.step()
        gradients.append({name: weight.grad for name, weight in trainable(fused).items()})
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
