"""What a run keeps when keblm-ray or its backbone changes.

A later release is a copy of the package with some lines changed, in a process of its own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import keblm_ray
from keblm_ray.model import hub as model_hub
from keblm_ray.model import huggingface
from tests.project import CONTRASTIVE, JOINT, Project
from tests.releases.record import FINETUNE, RUNS, unpack
from tests.tasks.corpora import write_tasks

ROOT = Path(__file__).parents[2]
LATER = {
    r"warmup: \w+ = 0.06": "warmup: float = 0.1\n    schedule: str = 'linear'",
    r"tiny_lr: ClassVar\[float] = 2e-3": "tiny_lr: ClassVar[float] = 1e-3",
    r"limit: \w+ = 1000\n": "limit: int = 9\n    by: str = 'id'\n",
    r"held_out: Holdout = Holdout\(\)": r"\g<0>\n    sampler: Holdout = Holdout(seed=1)",
    r"pairs_per_concept: \w+ = 50": "pairs_per_concept: int = 5\n    miner: str = 'none'",
    r"words: \w+ = 4\n": "words: float = 2\n",
    r"reduction_factor: \w+ = 4": "reduction_factor: int = 2",
    r'Field\(default=\["EXACT"]\)': 'Field(default=["BROAD"])\n    xrefs: int = 0',
    r"max_length: int = Field\(512,": "max_length: int = Field(9,",
}
"""Patterns in the source, and what replaces them: other defaults, and new keys."""
IN_THE_LATER_RELEASE = """
import json, sys
from pathlib import Path
from keblm_ray.cli.progress import showing_progress
from keblm_ray.finetuning.commands import finetune
from keblm_ray.store import Location
from tests.project import CONTRASTIVE, JOINT, Project
from tests.runs.test_metadata import describe

found = {}
for folder, run, *overrides in json.loads(sys.argv[1]):
    joint = [JOINT] if run == "joint" else []
    plan = Project(Path(folder), run).plan(*joint, *overrides)
    found[f"{Path(folder).name}/{run}"] = describe(plan)
for folder in map(Location.of, sys.argv[2:]):
    model, out = str(folder / "runs/recipe"), folder / "runs/tuned"
    finetune(folder / "pairs.yaml", ["epochs=1"], model, out, None, showing_progress)
print(json.dumps(found))
"""


def describe(plan):
    return {
        "folders": [
            *(x.folder.name for x in plan.tables.values()),
            *(dataset.store.folder.name for dataset in plan.datasets),
            *(stage.fingerprint for stage in plan.stages),
        ],
        "datasets": {
            dataset.name: dataset.objective.model_dump(mode="json") for dataset in plan.datasets
        },
        "recipe": plan.recipe.model_dump(mode="json"),
    }


def test_a_later_release_with_other_defaults_and_new_keys_redoes_nothing(keblm, project, tmp_path):
    later = shutil.copytree(Path(keblm_ray.__file__).parent, tmp_path / "later/keblm_ray")
    texts = {file: file.read_text() for file in later.rglob("*.py")}
    for pattern, replacement in LATER.items():
        changed = {file: re.sub(pattern, replacement, text) for file, text in texts.items()}
        assert changed != texts, pattern
        texts = changed
    for file, text in texts.items():
        file.write_text(text)

    ours, first = project.folder, unpack("format-1", tmp_path / "first").folder
    project.opened()
    project.finished()
    keblm("run", "recipe.yaml")
    write_tasks(ours)
    keblm(*FINETUNE)
    default_lr = "adapters.synonyms.lr=null"
    today = {
        f"{ours.name}/recipe": describe(project.plan(default_lr)),
        f"{ours.name}/joint": describe(Project(ours, "joint").opened(JOINT)),
        **{f"first/{run}": describe(Project(first, run).plan(*RUNS[run])) for run in RUNS},
    }
    runs = [[ours, "recipe", default_lr], [ours, "joint"], [ours, "new", default_lr]]
    runs += [[first, "recipe", *RUNS["recipe"]], [first, "joint", *RUNS["joint"][1:]]]
    environment = os.environ | {"PYTHONPATH": f"{later.parent}{os.pathsep}{ROOT}"}
    script = sys.executable, "-c", IN_THE_LATER_RELEASE, json.dumps(runs, default=str)
    then = json.loads(subprocess.check_output([*script, ours, first], env=environment))

    for run, before in today.items():
        assert then[run]["folders"] == before["folders"], run
    assert [len(list((x / "runs/tuned/trials").iterdir())) for x in (ours, first)] == [1, 1]

    def settings(run):
        recipe = then[f"{ours.name}/{run}"]["recipe"]
        synonyms, scopes = recipe["adapters"]["synonyms"], recipe["sources"]["terms"]["scopes"]
        keys = map(synonyms.get, ("warmup", "lr", "pairs_per_concept", "miner"))
        return [recipe["reduction_factor"], scopes, synonyms["held_out"]["limit"], *keys]

    assert settings("recipe") == [4, ["EXACT"], 1000, 0.06, 0.016, 50, "none"]
    assert settings("new") == [2, ["BROAD"], 9, 0.1, 0.008, 5, "none"]


def test_an_override_lasts_for_one_command(project):
    plain = describe(project.plan())
    project.opened("adapters.synonyms.warmup=0.5", "seed=4", "sources.terms.scopes=[]")
    assert describe(project.plan()) == plain


def test_a_key_that_is_newer_than_the_run_counts_once_it_is_changed(tmp_path):
    first = unpack("format-1", tmp_path)
    keys = [], ["sources.diseases.encoding=utf-8"], ["sources.diseases.encoding=ascii"]
    tables = [first.plan(*overrides).tables["diseases"] for overrides in keys]
    assert [source.is_done for source in tables] == [True, True, False]


def test_a_run_is_warned_when_its_method_changes(keblm, project, without_ray):
    project.opened()
    project.finished()
    assert "method:" not in keblm("run", "recipe.yaml").err
    assert "set method: keblm" in keblm("prepare", "recipe.yaml", *CONTRASTIVE).err


@pytest.mark.parametrize("release", ["first", "today"])
def test_a_losss_settings_do_not_rebuild_the_examples(tmp_path, release):
    project = unpack("format-1", tmp_path) if release == "first" else Project.create(tmp_path)
    before = project.prepared(*RUNS["recipe"])
    changes = ["synonyms.alpha=3", "synonyms.epsilon=0", "relations.margin=2"]
    changes += ["relations.negatives=5", "descriptions.mask_share=0.3"]
    after = project.plan(*RUNS["recipe"], *(f"adapters.{change}" for change in changes))
    assert not after.example_builds()
    assert not {s.fingerprint for s in before.stages} & {s.fingerprint for s in after.stages}
    fewer = project.plan(*RUNS["recipe"], "adapters.synonyms.pairs_per_concept=1")
    assert list(fewer.example_builds()) == ["synonyms"]


@pytest.fixture
def hub(project, monkeypatch):
    """The project's backbone, as `our/model` on a hub. The test moves its branches."""
    branches, find = {"main": "a" * 40, "v2": "c" * 40}, huggingface.inspect_backbone

    def on_the_hub(name, revision, any_encoder=False):
        assert name == "our/model"
        commit = branches.get(revision or "main", revision)
        return replace(
            find(str(project.folder / "backbone"), None, any_encoder),
            revision=commit,
            fingerprint=commit,
        )

    monkeypatch.setattr(huggingface, "inspect_backbone", on_the_hub)
    monkeypatch.setattr(model_hub, "read_file", lambda *_: None)
    return branches


def test_a_run_keeps_the_commit_of_its_backbone(project, hub):
    first = project.opened("backbone=our/model")
    hub["main"] = "b" * 40
    assert describe(project.plan("backbone=our/model")) == describe(first)
    assert Project(project.folder, "new").plan("backbone=our/model").recipe.revision == "b" * 40
    for asked, commit in (("v2", "c" * 40), ("b" * 40, "b" * 40)):
        assert project.plan("backbone=our/model", f"revision={asked}").recipe.revision == commit


def test_a_run_of_the_first_release_keeps_the_commit_in_its_recipe(project, hub):
    plan = project.opened("backbone=our/model")
    plan.run.write_recipe(plan.recipe)
    plan.run.mark.write_bytes(b'{"format": 1}')
    hub["main"] = "b" * 40
    assert project.plan("backbone=our/model").recipe.revision == "a" * 40


def test_a_fine_tuning_keeps_the_commit_of_a_plain_encoder(keblm, project, hub):
    write_tasks(project.folder)
    for commit in ("a" * 40, "b" * 40):
        hub["main"] = commit
        keblm("finetune", "pairs.yaml", "--model", "our/model", "--out", "out", "steps=1")
    assert len(list(Path("out/trials").iterdir())) == 1
