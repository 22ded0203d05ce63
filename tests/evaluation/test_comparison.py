"""A recipe's `evaluate`, and the command `compare`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from adapters import AdapterSetup
from ray import init as start_ray
from scipy.stats import spearmanr

from keblm_ray.cluster.connection import connected
from keblm_ray.data.batches import held_out_batches
from keblm_ray.evaluation.comparison import EvalModel
from keblm_ray.evaluation.scoring_jobs import scoring_jobs
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain import task_scores
from keblm_ray.pretrain.task_scores import score_tasks, tasks_during_training
from keblm_ray.runs.curves import read_curves
from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_evaluators
from keblm_ray.train.loop import train
from tests.ontology import PARTS, QUALITIES, term_id
from tests.project import CPU, JOINT, Project
from tests.stock import load_stock
from tests.tasks.corpora import TERMS, read_json, write_ratings, write_tasks
from tests.train.workers import own_parts

TASKS = "evaluate=[linking.yaml, similarity.yaml]"
PLAIN = "evaluate=plain.yaml"


@pytest.fixture(autouse=True)
def tasks(project):
    write_tasks(project.folder)
    write_ratings(project.folder)
    # Half of its dev mentions are synonyms in the ontology. Its dictionary has no synonyms.
    names = [f"{term_id(q, p)},{QUALITIES[q][0]} {PARTS[p][0]}" for q, p in TERMS]
    (project.folder / "names.csv").write_text("\n".join(["concept_id,name", *names]))
    rows = [f"{QUALITIES[q][1]}-{PARTS[p][q % 2]},{term_id(q, p)}" for q, p in TERMS[:48]]
    (project.folder / "plain.csv").write_text("\n".join(["mention,concept_id", *rows]))
    task = "task: linking\nformat: table\ndev: plain.csv\ndictionary: names.csv\n"
    (project.folder / "plain.yaml").write_text(task)


def run(keblm, project, *overrides):
    project.opened(*overrides)
    project.finished(*overrides)
    return keblm("run", "recipe.yaml", *overrides)


def scores(file):
    return {(row["task"], row["metric"]): row for row in read_json(file)["scores"]}


def of_the_run(project):
    return scores(project.out / "task-scores/comparison.json")


def test_a_run_scores_its_model_and_backbone_as_evaluate_does(keblm, project):
    printed, rows = run(keblm, project, TASKS), of_the_run(project)
    pooling = project.plan().final.pooling
    for key, model in ("model", "runs/recipe"), ("baseline", "backbone"):
        for task, metric in rows:
            own = [f"pooling={pooling}"] if task == "similarity" else []
            alone = json.loads(keblm("evaluate", f"{task}.yaml", "--model", model, *own).out)["dev"]
            assert rows[task, metric][key] == pytest.approx(alone[metric])
            assert rows[task, metric]["tfidf"] == pytest.approx(alone[f"tfidf_{metric}"])
    assert [row["count"] for row in rows.values()][:2] == [24, 24]
    assert printed.out.index("unseen_top1") < printed.out.index("document_loss")


def test_each_adapter_is_scored_alone_as_the_library_runs_it(keblm, project):
    run(keblm, project, "evaluate=similarity.yaml", "exclude_task_names=true")
    plan, stock = project.plan("evaluate=similarity.yaml"), load_stock(project.out)
    pairs = plan.tasks[0].data.splits["dev"]

    def vector(text):
        hidden = stock["model"](**stock["tokenizer"](text, return_tensors="pt"))[0][0]
        return hidden[0] if plan.final.pooling == "first" else hidden.mean(0)

    for name, score in of_the_run(project)["similarity", "spearman"]["adapters"].items():
        with AdapterSetup(name), torch.no_grad():
            cosines = [torch.cosine_similarity(vector(x.first), vector(x.second), 0) for x in pairs]
        expected = spearmanr([x.rating for x in pairs], np.round(cosines, 6)).statistic
        assert score == pytest.approx(expected, abs=0.02)


def test_answers_are_kept_and_only_what_changed_is_scored_again(keblm, project):
    first = run(keblm, project, TASKS)
    again = keblm("run", "recipe.yaml", TASKS)
    assert again.out == first.out
    assert "Scoring" not in again.err
    changed = run(keblm, project, TASKS, "consolidate.lr=1e-4").err
    assert "Scoring the backbone" not in changed
    assert "alone" not in changed

    Path("ratings.csv").write_text(Path("ratings.csv").read_text().replace("big", "wide"))
    assert "Scoring the backbone on similarity." in keblm("run", "recipe.yaml", TASKS).err
    assert "List task files under evaluate" in keblm("run", "recipe.yaml").out
    assert "unseen_top1" not in (project.out / "report.html").read_text()


def test_a_mention_that_is_a_name_in_a_source_is_not_unseen(keblm, project):
    assert "plain: 24 more are no name in the dictionary" in run(keblm, project, PLAIN).err
    rows = of_the_run(project)
    assert (rows["plain", "unseen_top1"]["count"], rows["plain", "top1"]["count"]) == (24, 48)
    keblm("compare", "plain.yaml", "--model", "runs/recipe", "--out", "compared")
    for key, row in scores(Path("compared/comparison.json")).items():
        assert row == rows[key] | {"adapters": {}}

    shutil.copytree("runs/recipe/model", "copy")
    assert "No run's sources" in keblm("compare", "plain.yaml", "--model", "copy").err


def test_excluded_names_reach_no_example_and_count_as_unseen(keblm, project):
    with Path("plain.csv").open("a") as file:
        file.write(f"\nRENAL,{term_id(0, 0)}")  # The preferred name of a parent in the ontology.
    lines = Path("plain.csv").read_text().splitlines()
    mentions = {line.split(",")[0].replace("-", " ").lower() for line in lines}

    def names_met(plan):
        texts = {
            text.lower()
            for dataset in plan.datasets[:-1]
            for examples in (dataset.store.train(np.arange(dataset.store.counts().train)),)
            for text in dataset.objective.texts(examples, dataset.store.lookup())
        }
        return mentions & texts

    project.opened()
    assert len(names_met(project.prepared(PLAIN))) > 12
    excluding = PLAIN, "exclude_task_names=true"
    assert "suspicious: " not in run(keblm, project, *excluding).err
    plan = project.plan(*excluding)
    assert not names_met(plan)
    relations = plan.adapters[1].store.counts().dropped
    assert relations["a task holds out its concept's preferred name"] >= len(QUALITIES)
    assert of_the_run(project)["plain", "unseen_top1"]["count"] == 49
    keblm("compare", "plain.yaml", "--model", "runs/recipe", "--out", "compared")
    assert scores(Path("compared/comparison.json"))["plain", "unseen_top1"]["count"] == 49


def test_tasks_change_no_stage(project):
    folders = [[x.folder for x in project.plan(*more).stages] for more in ([], [TASKS])]
    assert folders[0] == folders[1]


def test_a_joint_model_is_scored_too(keblm, project, one_worker):
    project.opened(JOINT)
    plan = project.prepared(JOINT, "evaluate=similarity.yaml")
    stage = plan.final
    train(
        stage,
        60,
        own_parts(stage, 0, 60),
        held_out_batches(stage),
        CPU,
        tasks_during_training(plan),
    )
    keblm("run", "joint.yaml", TASKS, "--out", str(project.out))
    row = of_the_run(project)["similarity", "spearman"]
    assert row["adapters"] == {}
    curve = read_curves(stage.folder).by_tag["tasks/similarity/spearman"]
    assert row["model"] != pytest.approx(row["baseline"], abs=0.02)
    assert [curve[0], curve[60]] == pytest.approx([row["baseline"], row["model"]], abs=0.01)
    refused = keblm("compare", "similarity.yaml", "--model", str(project.out), status=2)
    assert "--baseline: it is required for a joint" in refused.err


def test_a_run_whose_tables_were_deleted_is_still_scored(keblm, project):
    run(keblm, project)
    shutil.rmtree(project.out / "tables")
    assert "No run's sources are at hand" in keblm("run", "recipe.yaml", PLAIN).err
    assert of_the_run(project)["plain", "unseen_top1"]["count"] == 48


@pytest.mark.slow
@pytest.mark.cluster
def test_a_callers_cluster_gives_the_scores_of_one_process(keblm, project, monkeypatch):
    run(keblm, project, TASKS)
    alone = of_the_run(project)
    shutil.rmtree(project.out / "task-scores")
    monkeypatch.setattr("ray.init", start_ray)  # Which the `keblm` fixture forbids.
    with connected():
        monkeypatch.setattr(EvalModel, "_encoder", None)  # So this process cannot answer.
        score_tasks(project.plan(TASKS))
    for key, row in of_the_run(project).items():
        assert row["model"] == pytest.approx(alone[key]["model"], abs=0.01)


def test_tasks_that_share_names_stay_in_one_job(project):
    paths = [str(project.folder / f"{name}.yaml") for name in ("linking", "other", "plain")]
    (project.folder / "other.csv").write_text("concept_id,name,mention\nX:1,one,un\nX:2,two,deux")
    Path(paths[1]).write_text("task: linking\nformat: table\ndev: other.csv\ndictionary: other.csv")
    tasks = load_evaluators(paths, "dev")
    saved = SavedModel.from_pretrained(str(project.folder / "backbone"))
    model = EvalModel("m", saved, "mean", Location.of(project.folder / "answers"))
    shared, other = scoring_jobs([model], tasks, least_seconds=0)
    assert (shared.tasks, other.tasks) == (("linking", "plain"), ("other",))
    [whole] = scoring_jobs([model], tasks, least_seconds=60)
    assert sorted(whole.tasks) == ["linking", "other", "plain"]
    assert whole.memory > shared.memory > other.memory > 0
    other(tasks, "cpu")
    assert scoring_jobs([model], tasks, least_seconds=0) == [shared]


@pytest.mark.slow
def test_enough_work_starts_ray_and_gives_the_same_scores(keblm, project, monkeypatch):
    run(keblm, project, TASKS)  # Here the work is small, and the fixture forbids Ray.
    alone = of_the_run(project)
    shutil.rmtree(project.out / "task-scores")
    monkeypatch.setattr("ray.init", start_ray)
    monkeypatch.setattr(task_scores, "SHORTEST_JOB_SECONDS", 0)
    monkeypatch.setattr(task_scores, "usable_cores", lambda: 2)
    monkeypatch.setattr(EvalModel, "_encoder", None)  # So this process cannot answer.
    score_tasks(project.plan(TASKS))
    assert of_the_run(project) == alone


def test_a_small_task_is_scored_on_the_way_and_training_stays_the_same(keblm, project, one_worker):
    overrides = "evaluate=similarity.yaml", "adapters.synonyms.dropout=0.1"
    other = Project(project.folder, "other")
    for each, has_tasks in (project, True), (other, False):
        each.opened(*overrides)
        plan = each.prepared(*overrides)
        stage, tasks = plan.adapters[2], tasks_during_training(plan) if has_tasks else []
        train(stage, 60, own_parts(stage, 0, 60), held_out_batches(stage), CPU, tasks)
    ours, theirs = (each.plan(*overrides).adapters[2] for each in (project, other))
    assert ours.result().after == theirs.result().after
    curve = read_curves(ours.folder).by_tag["tasks/similarity/spearman"]
    assert len(curve) > 3

    run(keblm, project, *overrides)
    row = of_the_run(project)["similarity", "spearman"]
    assert curve[60] == pytest.approx(row["adapters"]["synonyms"], abs=0.02)
    assert curve[0] == pytest.approx(row["baseline"], abs=0.02)


def test_compare_takes_folders_seeds_a_baseline_and_test(keblm, project):
    Path("suite").mkdir()
    for name in ("one", "two"):
        Path(f"suite/{name}.yaml").write_text("task: similarity\ntest: ../ratings.csv")
    project.opened()
    project.finished()
    keblm("run", "recipe.yaml")
    models = "--model", "runs/recipe", "--model", "backbone"
    assert "no dev split. Give it dev" in keblm("compare", "suite", *models, status=2).err
    printed = keblm("compare", "suite", *models, "--baseline", "backbone", "--test", "--out", "o")
    assert "task, on test" in printed.out

    alone = [
        json.loads(keblm("evaluate", "suite/one.yaml", "--model", m).out) for m in models[1::2]
    ]
    run_score, backbone_score = (each["test"]["spearman"] for each in alone)
    [mean] = read_json(Path("o/comparison.json"))["means"]
    assert mean["model"] == pytest.approx((run_score + backbone_score) / 2)
    assert mean["gain"]["mean"] == pytest.approx((run_score - backbone_score) / 2)
    assert mean["count"] == 400


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("evaluate=pairs.yaml", "pairs.yaml: task: pairs needs fine-tuning"),
        ("evaluate=missing.yaml", "missing.yaml: does not exist"),
        ("evaluate=backbone", "holds no task file"),
        ("evaluate=[plain.yaml, plain.yaml]", "another task is also called plain"),
        ("exclude_task_names=true", "it needs the tasks, under evaluate"),
    ],
)
def test_a_bad_task_is_refused_before_anything_trains(keblm, project, override, problem):
    assert problem in keblm("run", "recipe.yaml", override, status=2).err
    assert not project.out.exists()


def test_a_scoring_that_fails_leaves_the_model_and_the_report(keblm, project, monkeypatch):
    def broken(self, device):
        encoder = load(self, device)
        if encoder:
            encoder.forward = lambda batch: torch.full((len(batch.rows), 4), torch.nan)
        return encoder

    load = EvalModel._encoder
    monkeypatch.setattr(EvalModel, "_encoder", broken)
    project.opened()
    project.finished()
    assert "outputs are not finite" in keblm("run", "recipe.yaml", TASKS, status=1).err
    assert (project.out / "model/manifest.json").exists()
    assert "not finite" in (project.out / "report.html").read_text()
