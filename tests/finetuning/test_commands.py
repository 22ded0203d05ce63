"""The three commands, in this process. Only the slow tests start Ray."""

import json
import re
import statistics
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from sklearn.metrics import accuracy_score, f1_score

from keblm_ray.finetuning.trial import Trial, Tuner
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.tasks.evaluator import Evaluator
from tests.backbones import save_backbone
from tests.project import JOINT, finish_at_random
from tests.tasks.corpora import predictions, read_json

OUT = Path("out")
MODEL_PAGE = Path(__file__).parents[2] / "docs/using.md"


def finetune(keblm, task, *overrides, model="backbone", out=OUT, status=0):
    arguments = [f"{task}.yaml", "--model", model, "--out", str(out), "workers=1", *overrides]
    return keblm("finetune", *arguments, status=status)


def weights_in(folder):
    return {
        f"{file.parent.relative_to(folder)}/{name}": weight
        for file in Path(folder).rglob("*.safetensors")
        for name, weight in safetensors.torch.load_file(file).items()
    }


@pytest.mark.parametrize(
    ("task", "metric", "least"),
    [("linking", "top1", 0.8), ("pairs", "accuracy", 0.9), ("tagging", "f1", 0.9)],
)
def test_a_task_is_learnt_and_its_model_scores_the_same(keblm, pretrained, task, metric, least):
    finetune(keblm, task, model=pretrained)
    scores = read_json(OUT / "scores.json")
    assert scores["test"][metric] >= least
    assert json.loads(keblm("evaluate", f"{task}.yaml", "--model", "out").out) == scores


@pytest.mark.parametrize(
    "model_type", ["roberta", "albert", "distilbert", "mpnet", "data2vec-text"]
)
def test_any_plain_encoder_is_a_baseline(keblm, model_type):
    save_backbone(Path("other"), model_type, head=False)
    with Path("pairs-dev.tsv").open("a") as file:  # It reaches the last position.
        file.write(f"{'kidney ' * 60}\tbig\tyes\n")
    finetune(keblm, "pairs", "epochs=2", model="other")
    scores = json.loads(keblm("evaluate", "pairs.yaml", "--model", "out/model").out)
    assert scores == read_json(OUT / "scores.json")


def test_stock_adapters_gives_the_stored_predictions(keblm, pretrained, monkeypatch):
    finetune(keblm, "pairs", "epochs=6", model=pretrained)
    rows = [line.split("\t") for line in Path("pairs-test.tsv").read_text().splitlines()[1:]]
    stored = [each["predicted"] for each in predictions(OUT)]
    assert len(set(stored)) > 1

    monkeypatch.chdir(OUT)
    blocks = re.findall(r"```python\n(.*?)```", MODEL_PAGE.read_text(), re.DOTALL)
    exec(next(block for block in blocks if "load_adapter_fusion" in block), names := {})
    head = safetensors.torch.load_file("model/heads/task.safetensors")
    inputs = names["tokenizer"]([row[:2] for row in rows], padding=True, return_tensors="pt")
    logits = names["model"](**inputs).last_hidden_state[:, 0] @ head["weight"].T + head["bias"]
    labels = names["manifest"]["finetuned"]["labels"]
    assert [labels[index] for index in logits.argmax(1)] == stored

    gold, scores = [row[2] for row in rows], read_json(Path("scores.json"))["test"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(gold, stored))
    assert scores["macro_f1"] == pytest.approx(f1_score(gold, stored, average="macro"))


@pytest.mark.parametrize(
    ("tune", "moved"), [("all", {"backbone", "adapters", "fusion"}), ("fusion", {"fusion"})]
)
def test_what_trains_and_at_which_rate(keblm, pretrained, tune, moved):
    """Adam's first step moves a weight by its rate."""
    finetune(keblm, "pairs", "steps=1", f"tune={tune}", "lr=1e-3", "head_lr=0.1", model=pretrained)
    before, after = weights_in(f"{pretrained}/model"), weights_in(OUT / "model")
    steps = {n: (after[n] - before[n]).abs().max().item() for n in after.keys() & before.keys()}
    assert {name.split("/")[0] for name, step in steps.items() if step} == moved
    assert max(steps.values()) == pytest.approx(1e-3, rel=0.01)
    assert after["heads/bias"].abs().tolist() == pytest.approx([0.1] * 3, rel=0.01)


def test_dev_selects_and_only_its_choice_reads_test(keblm):
    grid = ["lr=[1e-7, 5e-3]", "seed=[3, 4]", "epochs=3", "head_lr=1e-7"]
    with patch.object(Trial, "test", autospec=True, side_effect=Trial.test) as tested:
        out, _ = finetune(keblm, "tagging", *grid)
    tasks = [call.args[0].task for call in tested.call_args_list]
    assert [(task.lr, task.seed) for task in tasks] == [(5e-3, 3), (5e-3, 4)]
    assert re.search(r"0\.005 .* selected", out)

    results = read_json(OUT / "results.json")
    f1 = results["scores"]["test"]["f1"]
    assert f1["mean"] == pytest.approx(statistics.mean(f1["seeds"]))
    assert f1["std"] == pytest.approx(statistics.stdev(f1["seeds"]))
    assert results["grid"][0]["dev"]["mean"] < results["grid"][1]["dev"]["mean"]

    with patch.object(Tuner, "run", autospec=True, side_effect=Tuner.run) as trained:
        assert finetune(keblm, "tagging", *grid).out == out
        finetune(keblm, "tagging", *grid, "test=tagging-dev.tsv")
        assert trained.call_count == 0
        finetune(keblm, "tagging", *grid, "seed=[3, 4, 5]")
        assert trained.call_count == 2


def test_the_best_epoch_is_kept_and_not_the_last(keblm):
    """The dev labels are the wrong ones, so learning makes its score worse."""
    dev = Path("pairs-dev.tsv")
    dev.write_text(
        re.sub(r"(yes|maybe)$", "no", dev.read_text().replace("\tno", "\tYES"), flags=re.M)
    )
    finetune(keblm, "pairs")
    [result] = OUT.glob("trials/*/result.json")
    curve = [epoch["accuracy"] for epoch in read_json(result)["dev"]]
    scores = json.loads(keblm("evaluate", "pairs.yaml", "--model", "out").out)
    assert scores["dev"]["accuracy"] == max(curve) > curve[-1]


@pytest.mark.parametrize(("task", "precision"), [("linking", "fp32"), ("pairs", "fp16")])
def test_an_interrupted_trial_resumes_exactly(keblm, pretrained, monkeypatch, task, precision):
    monkeypatch.setattr("keblm_ray.train.engine.INITIAL_SCALE", 2.0**22)
    settings = "epochs=3", "checkpoint_minutes=0", f"precision={precision}"
    train_epoch = Tuner._train_epoch
    finetune(keblm, task, *settings, model=pretrained, out="whole")

    def stop_in_the_third(self, model):
        train_epoch(self, model)
        if len(self.history.dev) == 2:
            raise KeyboardInterrupt

    with patch.object(Tuner, "_train_epoch", stop_in_the_third):
        finetune(keblm, task, *settings, model=pretrained, status=130)
    assert "resumes from step" in finetune(keblm, task, *settings, model=pretrained).err
    torch.testing.assert_close(weights_in(OUT / "model"), weights_in("whole/model"), rtol=0, atol=0)
    assert predictions(OUT) == predictions(Path("whole"))
    assert not list(OUT.glob("trials/*/checkpoint*"))


def test_a_point_that_diverges_is_passed_over(keblm):
    out, err = finetune(keblm, "pairs", "lr=[1e30, 1e-3]", "epochs=1")
    assert re.search(r"1e\+30 +diverged", out)
    assert "lr=1e+30, seed 0 diverged" in err
    assert "Try a lower lr" in finetune(keblm, "pairs", "lr=1e30", status=1).err


def test_the_gain_over_a_baseline(keblm):
    finetune(keblm, "linking", "epochs=0", out="base")
    zero_shot = json.loads(keblm("evaluate", "linking.yaml", "--model", "backbone").out)
    assert zero_shot == read_json(Path("base/scores.json"))

    out, _ = finetune(keblm, "linking", "--baseline", "base")
    gain = read_json(OUT / "results.json")["gains"]["test"]["top1"]
    expected = read_json(OUT / "scores.json")["test"]["top1"] - zero_shot["test"]["top1"]
    assert gain["mean"] == pytest.approx(expected)
    assert gain["p"] < 0.05
    assert "gain over backbone" in out
    _, err = finetune(keblm, "linking", "--baseline", "base", "test=linking-dev.tsv", status=2)
    assert "was scored on other test examples" in err
    _, err = finetune(keblm, "linking", "--baseline", "base", "add_mentions=true", status=2)
    assert "or another dictionary" in err
    Path("base/predictions/seed-0/dev.jsonl").write_text("")
    assert "damaged" in finetune(keblm, "linking", "--baseline", "base", status=2).err


def test_one_long_document_is_resampled_by_sentence(keblm):
    test = Path("tagging-test.tsv")
    test.write_text(f"-DOCSTART-\tO\n\n{test.read_text()}")
    finetune(keblm, "tagging", "steps=1", out="base")
    _, err = finetune(keblm, "tagging", "steps=6", "--baseline", "base")
    gain = read_json(OUT / "results.json")["gains"]["test"]["f1"]
    assert gain["low"] < gain["mean"] < gain["high"]
    assert "test: intervals resample 24 examples" in err
    assert "With one seed" in err


def test_a_tagger_is_evaluated_with_the_types_that_it_learnt(keblm):
    finetune(keblm, "tagging", "types=[finding]", "as_type=X", "epochs=3")
    scores = json.loads(keblm("evaluate", "tagging.yaml", "--model", "out").out)
    assert scores == read_json(OUT / "scores.json")
    assert scores["test"]["f1"] > 0.5


def test_an_ablation_has_each_row_of_the_table(keblm, pretrained):
    settings = ["linking.yaml", "epochs=0", "workers=1"]
    frozen = ["epochs=1", "tune=fusion", "--run", pretrained, "--out", "ablation"]
    assert "backbone, seed 0 had nothing to train" in keblm("ablate", *settings, *frozen).err
    out, _ = keblm("ablate", *settings, "--run", pretrained, "--out", "ablation")
    rows = list(read_json(Path("ablation/ablation.json"))["rows"])
    only = [f"no-consolidation-only-{name}" for name in ("descriptions", "synonyms")]
    assert rows == ["full", "no-consolidation", *only, "untrained-adapters", "backbone"]
    assert all(row in out for row in [*rows, "TF-IDF"])
    keblm("report", "ablation")
    assert all(f"<td>{row}" in Path("ablation/report.html").read_text() for row in rows)

    answers = {row: predictions(Path("ablation/rows", row)) for row in rows}
    assert len(set(map(str, answers.values()))) == len(rows)
    for row, model in (("full", pretrained), ("backbone", "backbone")):
        finetune(keblm, "linking", "epochs=0", model=model, out=f"alone-{row}")
        assert answers[row] == predictions(Path(f"alone-{row}"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("finetune pairs.yaml epochz=3", "epochz"),
        ("finetune pairs.yaml task=parsing", "one of annotation, linking, pairs, similarity"),
        ("finetune pairs.yaml train=null", "train: this key is required"),
        ("finetune pairs.yaml lr=[]", "lr: the list is empty"),
        (f"finetune pairs.yaml seed={list(range(1001))}".replace(", ", ","), "1,001 trials"),
        ("finetune pairs.yaml test=gone.tsv", "test.path: "),
        (
            "finetune pairs.yaml dev=linking-dev.tsv",
            "needs the columns sentence1, sentence2, label",
        ),
        ("finetune pairs.yaml train=pairs-t*.tsv", "it also gives the test examples"),
        ("finetune pairs.yaml columns.doc_id=patinet", "sentence2, label, patinet"),
        ("finetune pairs.yaml --model no/such", "--model: no/such is neither"),
        ("finetune pairs.yaml --baseline backbone", "backbone has no results.json"),
        ("finetune linking.yaml dictionary=null", "train.dictionary: this key is required"),
        ("finetune linking.yaml head_lr=1e-3", "linking adds no layers"),
        ("finetune linking.yaml tune=fusion", "has no fusion"),
        ("finetune tagging.yaml types=[Drug]", "no spans of these types"),
        ("evaluate pairs.yaml", "has no head for pairs"),
        ("evaluate linking.yaml pooling=[first,mean]", "one value, not a list"),
        ("ablate pairs.yaml --run backbone", "is not a pretraining run"),
    ],
    ids=lambda value: value[:50],
)
def test_a_mistake_is_one_message_and_writes_nothing(keblm, arguments, message):
    command, *rest = arguments.split()
    model = [] if command == "ablate" else ["--model", "backbone"]
    out = [] if command == "evaluate" else ["--out", "out"]
    [line] = keblm(command, *model, *out, *rest, status=2).err.splitlines()
    assert message in line
    assert not OUT.exists()


def test_a_folder_of_other_things_is_not_overwritten(keblm, pretrained):
    before = weights_in(pretrained)
    assert "would overwrite" in finetune(keblm, "pairs", out=pretrained, status=2).err
    assert weights_in(pretrained).keys() == before.keys()
    finetune(keblm, "pairs", "steps=1")
    assert "holds the model to start from" in finetune(keblm, "pairs", model="out", status=2).err


@pytest.mark.slow
def test_trials_on_ray_give_what_they_give_one_by_one(keblm, project, pretrained):
    grid = ["seed=[0, 1]", "epochs=2"]
    finetune(keblm, "pairs", *grid, model=pretrained)
    done = project.keblm("finetune", "pairs.yaml", "--model", pretrained, "--out", "ray", *grid)
    assert "2 to run on Ray" in done.stderr
    torch.testing.assert_close(weights_in("ray/model"), weights_in(OUT / "model"))
    assert predictions(Path("ray"), seed=1) == predictions(OUT, seed=1)


@pytest.mark.slow
@pytest.mark.cluster
def test_a_linker_that_trained_on_ray_links_as_it_was_scored(keblm, project):
    settings = "seed=[0, 1]", "epochs=2", "add_mentions=true"
    done = project.keblm(
        "finetune", "linking.yaml", "--model", "backbone", "--out", "out", *settings
    )
    assert "2 to run on Ray" in done.stderr
    rows = [line.split("\t") for line in Path("linking-test.tsv").read_text().splitlines()[1:]]
    found = map(json.loads, keblm("link", "out", *(row[0] for row in rows)).out.splitlines())
    first = [each["candidates"][0]["concept_id"] for each in found]
    top1 = accuracy_score([row[1] for row in rows], first)
    assert top1 == read_json(OUT / "scores.json")["test"]["top1"]


def test_a_joint_run_is_not_ablated_before_a_corrected_reader_is_compared(keblm, project):
    project.opened(JOINT)
    plan = project.prepared(JOINT)
    finish_at_random(plan.final, 0)
    plan.run.write_recipe(plan.recipe)
    publish_model(plan)
    with patch.object(Plan, "uncompared", [plan.final]):
        _, err = keblm("ablate", "pairs.yaml", "--run", str(project.out), "--out", "out", status=2)
    assert "a reader has been corrected" in err
    assert not OUT.exists()


@pytest.mark.parametrize("task", ["tagging", "pairs", "linking"])
def test_a_loss_that_becomes_nan_leaves_the_best_epoch_before_it(keblm, task):
    train_epoch = Tuner._train_epoch

    def with_nan_in_the_third(self, encoder):
        loss, factor = type(self.task).loss, torch.nan if len(self.history.dev) == 2 else 1
        with patch.object(type(self.task), "loss", lambda *given: loss(*given) * factor):
            train_epoch(self, encoder)

    with patch.object(Tuner, "_train_epoch", with_nan_in_the_third):
        _, err = finetune(keblm, task, "epochs=4")
    assert "diverged in epoch 3" in err
    assert all(weight.isfinite().all() for weight in weights_in(OUT / "model").values())
    [[curve]] = (point["epochs"] for point in read_json(OUT / "results.json")["grid"])
    scores = json.loads(keblm("evaluate", f"{task}.yaml", "--model", "out").out)
    assert (len(curve), next(iter(scores["dev"].values()))) == (2, max(curve))


@pytest.mark.parametrize(
    ("task", "message"), [("tagging", "finds nothing"), ("pairs", "tells no pairs apart")]
)
def test_a_model_that_has_learnt_nothing_says_so_first(keblm, task, message):
    with patch("torch.nn.init.zeros_", lambda bias: bias.data[:1].fill_(100)):  # Row 0 always wins.
        _, err = finetune(keblm, task, "steps=6", "lr=1e-9")
    first, *_, last = (line for line in err.splitlines() if ": step " not in line)
    assert first.startswith(f"The model {message}")
    assert "It trained for 6 steps" in first
    assert "no sign that it works" in last
    assert message in keblm("evaluate", f"{task}.yaml", "--model", "out").err.splitlines()[0]


def test_a_small_set_trains_for_enough_steps_unless_epochs_are_set(keblm):
    def steps(*overrides):
        finetune(keblm, "tagging", "batch_size=48", *overrides)
        [point] = read_json(OUT / "results.json")["grid"]
        return point["steps"], len(point["epochs"][0])

    assert steps("epochs=null") == (100, 5)
    assert steps("epochs=5") == (10, 5)


def test_a_small_set_with_a_tiny_dev_keeps_its_last_epoch(keblm):
    scores = [{"f1": f1} for f1 in (0.9, 0.5, 0.5, 0.5, 0.6)]
    with patch.object(Evaluator, "score", side_effect=chain(scores, repeat(scores[-1]))):
        finetune(keblm, "tagging", "epochs=null")
    [result] = OUT.glob("trials/*/result.json")
    assert read_json(result)["best"] == 4
    assert read_json(OUT / "results.json")["grid"][0]["dev"]["mean"] == 0.6


def test_a_fine_tuning_keeps_the_defaults_that_it_began_with(keblm):
    Path("plain.yaml").write_text("task: tagging\ntrain: tagging-train.tsv\n")
    finetune(keblm, "plain", "epochs=5", "batch_size=32", "lr=0.0024")
    stored = read_json(OUT / "study.json")
    earlier = {"epochs": 5, "batch_size": 32, "tiny_lr": 3e-4}
    stored["settings"]["task.tagging"]["defaults"] |= earlier
    (OUT / "study.json").write_text(json.dumps(stored))
    with patch.object(Tuner, "run", side_effect=AssertionError):
        finetune(keblm, "plain")
    assert read_json(OUT / "results.json")["settings"]["batch_size"] == 32
