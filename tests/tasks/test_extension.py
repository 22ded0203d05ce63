"""The tasks of an installed package, through the commands that ours go through."""

import json
from pathlib import Path

import numpy as np
import pytest

import keblm_ray
from keblm_ray.config.registry import _all_registrations
from tests.ontology import PARTS, QUALITIES
from tests.tasks.corpora import SPLITS, TERMS, predictions, read_json

ENTRY_POINTS = """[keblm_ray.tasks]
regression = tests.tasks.installed_tasks:Regression
probe = tests.tasks.installed_tasks:Probe
broken = tests.tasks.installed_tasks:Missing
"""
VALUES = {f"{QUALITIES[q][0]} {PARTS[p][0]}": q % 2 for q, p in TERMS}
TEXTS = {split: list(VALUES)[place::5] for place, split in enumerate(SPLITS)}


@pytest.fixture(autouse=True)
def installed(project, tmp_path_factory, monkeypatch):
    info = tmp_path_factory.mktemp("site") / "more_tasks-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: more-tasks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)
    for split, texts in TEXTS.items():
        (project.folder / f"{split}.tsv").write_text("".join(f"{t}\t{VALUES[t]}\n" for t in texts))
    splits = "dev: dev.tsv\ntest: test.tsv\n"
    (project.folder / "probe.yaml").write_text(f"task: probe\n{splits}")
    task = f"task: regression\ntrain: train.tsv\n{splits}lr: 5e-3\nhead_lr: 1e-2\nworkers: 1\n"
    (project.folder / "regression.yaml").write_text(task)
    _all_registrations.cache_clear()
    yield
    _all_registrations.cache_clear()


def closeness(predicted, split):
    return 1 - np.mean(abs(np.array(predicted) - [VALUES[text] for text in TEXTS[split]]))


def test_a_task_is_fine_tuned_compared_evaluated_and_reported(keblm):
    arguments = "finetune", "regression.yaml", "--model", "backbone"
    keblm(*arguments, "--out", "short", "steps=1")
    printed = keblm(*arguments, "--out", "long", "epochs=60", "--baseline", "short")
    short, long = (
        closeness([row["predicted"] for row in predictions(Path(out))], "test")
        for out in ("short", "long")
    )
    gain = read_json(Path("long/results.json"))["gains"]["test"]["closeness"]
    assert gain["mean"] == pytest.approx(long - short)
    assert gain["low"] > 0
    assert "closeness" in printed.out

    scores = json.loads(keblm("evaluate", "regression.yaml", "--model", "long").out)
    assert scores["test"] == {"closeness": pytest.approx(long, abs=1e-5)}
    keblm("report", "long")
    assert f"{100 * long:.1f}" in Path("long/report.html").read_text()


def test_a_task_without_fine_tuning_is_evaluated_and_compared(keblm, pretrained):
    expected = closeness(keblm_ray.load(pretrained).embed(TEXTS["dev"])[:, 0], "dev")
    scores = json.loads(keblm("evaluate", "probe.yaml", "--model", pretrained).out)
    assert scores["dev"] == {"closeness": pytest.approx(expected, abs=1e-5)}

    keblm("compare", "probe.yaml", "--model", pretrained, "--out", "out")
    [row] = read_json(Path("out/comparison.json"))["scores"]
    assert row["model"] == pytest.approx(expected, abs=1e-5)
    assert row["tfidf"] == pytest.approx(closeness([0.25] * len(TEXTS["dev"]), "dev"))
    assert row["count"] == len(TEXTS["dev"])


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("evaluate regression.yaml", "has no head for regression"),
        ("compare regression.yaml", "These need none: annotation, linking, probe, similarity."),
        ("finetune probe.yaml --out out", "probe is only scored"),
        ("evaluate probe.yaml task=other", "of annotation, broken, linking, pairs, probe, regr"),
        ("evaluate probe.yaml task=broken", "task: 'broken' comes from the package more-tasks"),
    ],
)
def test_what_a_task_cannot_do_is_refused(keblm, command, problem):
    assert problem in keblm(*command.split(), "--model", "backbone", status=2).err
