"""What a run keeps when keblm-ray or its backbone changes.

A later release is a copy of the package with some lines changed, in a process of its own.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

import keblm_ray
from keblm_ray.config.settings import all_kinds
from keblm_ray.model import loading, pooling
from keblm_ray.objectives.synonyms import Synonyms
from keblm_ray.reading.keys import TableKeys
from keblm_ray.sources.obo import Obo
from keblm_ray.sources.table import Table
from tests.project import CONTRASTIVE, JOINT, Project
from tests.releases.record import FINETUNE, RUNS
from tests.tasks.corpora import write_tasks

ROOT = Path(__file__).parents[2]
LATER = {
    "config/training.py": [
        ("warmup: Share = 0.06", "warmup: Share = 0.1\n    schedule: str = 'linear'"),
        ("tiny_lr: ClassVar[float] = 2e-3", "tiny_lr: ClassVar[float] = 1e-3"),
    ],
    "objectives/holdout.py": [("limit: PositiveInt = 1000", "limit: int = 9\n    by: str = 'id'")],
    "objectives/synonyms.py": [
        (
            "    pairs_per_concept: Count = 50",
            "    pairs_per_concept: Count = 5\n    miner: str = 'hard'\n"
            "    value_before_added = {'miner': 'none'}",
        )
    ],
    "objectives/relations.py": [
        ("import Count, Length", "import Count, Length\nfrom .holdout import Holdout"),
        (
            "    negatives: Count = 8",
            "    negatives: Count = 8\n    sampler: Holdout = Holdout(seed=1)\n"
            "    value_before_added = {'sampler': {}}",
        ),
    ],
    "objectives/triples.py": [
        (
            "    max_length: Length = 128",
            "    max_length: Length = 128\n    once: bool = True\n"
            "    value_before_added = {'once': False}",
        )
    ],
    "objectives/joint.py": [("words: NonNegativeFloat = 4", "words: NonNegativeFloat = 2")],
    "runs/recipe.py": [("reduction_factor: Count = 4", "reduction_factor: Count = 2")],
    "sources/obo.py": [
        ('Field(default=["EXACT"])', 'Field(default=["BROAD"])\n    xrefs: int = 0')
    ],
    "tasks/pairs.py": [("max_length: int = Field(512,", "max_length: int = Field(9,")],
}
_SOURCE = ["format", "namespace", "skip_bad_files", "licence"]
_FIRST = yaml.safe_load(files("keblm_ray.runs").joinpath("format_1.yaml").read_text())
_PAIRS = [*_FIRST["Objective"], "batch_size", "max_length", "objective", "scale", "pooling"]
NEWER_CLASSES = {
    "DescriptionPairs": _PAIRS,
    "RelationPairs": [*_PAIRS, "held_out_negatives"],
    "SynonymPairs": [*_PAIRS, "pairs_per_concept", "candidates"],
    "ContrastiveConsolidation": [*_FIRST["Consolidation"], "fusion"],
    "Icd10cm": [*_SOURCE, "inclusion_terms"],
    "Omop": [*_SOURCE, "vocabularies", "domains", "standard", "languages", "quoting"],
    "Similarity": [
        *("task", "format", "train", "dev", "test", "dev_share", "encoding", "columns"),
        *("strip_punctuation", "pooling", "max_length", *TableKeys.model_fields),
    ],
    "Snomed": [*_SOURCE, "language", "language_set"],
}
"""The first keys of each settings class that the first release lacked."""
IN_THE_LATER_RELEASE = """
import json, sys
from pathlib import Path
from keblm_ray.cli.terminal.progress import showing_progress
from keblm_ray.finetune.commands import finetune
from keblm_ray.store import Location
from tests.project import CONTRASTIVE, JOINT, Project
from tests.runs.test_origin import describe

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
            *(each.folder.name for each in plan.tables.values()),
            *(feed.store.folder.name for feed in plan.feeds),
            *(stage.fingerprint for stage in plan.stages),
        ],
        "feeds": {feed.name: feed.objective.model_dump(mode="json") for feed in plan.feeds},
        "recipe": plan.recipe.model_dump(mode="json"),
    }


def first_release(folder):
    with tarfile.open(ROOT / "tests/releases/format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Project(folder)


def finished(project, keblm):
    project.opened()
    project.finished()
    keblm("run", "recipe.yaml")
    write_tasks(project.folder)
    return project


def test_a_later_release_with_other_defaults_and_new_keys_redoes_nothing(keblm, project, tmp_path):
    later = shutil.copytree(Path(keblm_ray.__file__).parent, tmp_path / "later/keblm_ray")
    for name, changes in LATER.items():
        for old, new in changes:
            text = (later / name).read_text()
            assert old in text, old
            (later / name).write_text(text.replace(old, new))

    own, first = finished(project, keblm).folder, first_release(tmp_path / "first").folder
    keblm(*FINETUNE)
    default_lr = "adapters.synonyms.lr=null"
    today = {
        f"{own.name}/recipe": describe(project.plan(default_lr)),
        f"{own.name}/joint": describe(Project(own, "joint").opened(JOINT)),
        **{f"first/{run}": describe(Project(first, run).plan(*RUNS[run])) for run in RUNS},
    }
    runs = [[own, "recipe", default_lr], [own, "joint"], [own, "new", default_lr]]
    runs += [[first, "recipe", *RUNS["recipe"]], [first, "joint", *RUNS["joint"][1:]]]
    environment = os.environ | {"PYTHONPATH": f"{later.parent}{os.pathsep}{ROOT}"}
    command = [
        sys.executable,
        "-c",
        IN_THE_LATER_RELEASE,
        json.dumps(runs, default=str),
        own,
        first,
    ]
    then = json.loads(subprocess.check_output(command, env=environment))

    for run, before in today.items():
        assert then[run]["folders"] == before["folders"], run
    assert [len(list((each / "runs/tuned/trials").iterdir())) for each in (own, first)] == [1, 1]

    def settings(run):
        recipe = then[f"{own.name}/{run}"]["recipe"]
        synonyms, scopes = recipe["adapters"]["synonyms"], recipe["sources"]["terms"]["scopes"]
        keys = ("warmup", "lr", "pairs_per_concept", "miner")
        return [
            recipe["reduction_factor"],
            scopes,
            synonyms["held_out"]["limit"],
            *map(synonyms.get, keys),
        ]

    assert then["first/joint"]["feeds"]["joint.knowledge"]["once"] is False
    assert settings("recipe") == [4, ["EXACT"], 1000, 0.06, 0.016, 50, "none"]
    assert settings("new") == [2, ["BROAD"], 9, 0.1, 0.008, 5, "hard"]


def test_each_key_since_the_first_release_says_what_earlier_runs_did():
    first = _FIRST | NEWER_CLASSES
    kinds = {kind.__name__: kind for kind in all_kinds()}
    assert first.keys() <= kinds.keys(), "stored runs know these classes by their names"
    for name, kind in kinds.items():
        if (
            kind.__module__.startswith("keblm_ray")
            and kind.defaults()
            and not kind.__subclasses__()
        ):
            assert name in first, "list the first keys of a new class in NEWER_CLASSES"
    for name, keys in first.items():
        added = kinds[name].defaults().keys() - set(keys) - {"take_corrections"}
        assert added == kinds[name].value_before_added.keys(), name


@pytest.mark.parametrize("release", ["first", "today"])
def test_a_losss_settings_do_not_rebuild_the_examples(tmp_path, release):
    project = first_release(tmp_path) if release == "first" else Project.create(tmp_path)
    before = (
        project.prepared(*RUNS["recipe"]) if release == "today" else project.plan(*RUNS["recipe"])
    )
    changes = ["synonyms.alpha=3", "synonyms.epsilon=0", "relations.margin=2"]
    changes += ["relations.negatives=5", "descriptions.mask_share=0.3"]
    after = project.plan(*RUNS["recipe"], *(f"adapters.{each}" for each in changes))
    assert not after.example_builds()
    assert not {s.fingerprint for s in before.stages} & {s.fingerprint for s in after.stages}
    fewer = project.plan(*RUNS["recipe"], "adapters.synonyms.pairs_per_concept=1")
    assert list(fewer.example_builds()) == ["synonyms"]


@pytest.mark.parametrize("release", ["first", "today"])
@pytest.mark.parametrize(
    ("kind", "key", "redone"),
    [
        (Obo, "sources.terms", {"descriptions", "relations", "synonyms", "consolidate"}),
        (Synonyms, "adapters.synonyms", {"synonyms", "consolidate"}),
    ],
)
def test_a_correction_is_announced_and_taken_only_on_request(
    keblm, project, monkeypatch, release, kind, key, redone
):
    overrides = RUNS["recipe"] if release == "first" else []
    if release == "first":
        first_release(project.folder)
    else:
        finished(project, keblm)
    before, today = project.plan(*overrides), kind.version
    kept = 1 if release == "first" else today
    monkeypatch.setattr(kind, "version", today + 1)
    monkeypatch.setattr(kind, "correction", "It lost every tenth name.")

    err = keblm("run", "recipe.yaml", *overrides).err
    assert "Nothing to train" in err
    [note] = {line for line in err.splitlines() if line.startswith(f"{key}: ")}
    assert f"this run keeps what version {kept} made, and version {today + 1} has" in note
    assert "It lost every tenth name. To take it, run again with take_corrections=true" in note

    taken = project.prepared(*overrides, "take_corrections=true")
    rereads = kind is Obo or release == "first"  # Its reader of OBO has really been corrected.
    redone = {stage.name for stage in taken.stages} if rereads else redone
    assert {stage.name for stage in taken.stages if not stage.is_done} == redone
    assert (taken.tables["terms"].folder != before.tables["terms"].folder) == rereads
    keblm("prepare", "recipe.yaml", *overrides, "take_corrections=true")  # Only `run` decides.
    assert describe(project.plan(*overrides)) == describe(before)

    project.finished(*overrides, "take_corrections=true")
    keblm("run", "recipe.yaml", *overrides, "take_corrections=true")
    assert "correction" not in keblm("run", "recipe.yaml", *overrides).err
    assert describe(project.plan(*overrides)) == describe(taken)
    assert "take_corrections" not in (project.out / "recipe.yaml").read_text()


def test_a_first_release_run_is_told_of_its_corrected_readers_and_trains_nothing(keblm, project):
    first_release(project.folder)
    err = keblm("run", "recipe.yaml", *RUNS["recipe"]).err
    assert "sources.terms: this run keeps what version 1 made" in err
    assert "discarded synonyms" in err
    assert "Nothing to train" in err


def test_a_run_that_keeps_version_1_takes_no_further_file_of_a_folder(project, monkeypatch):
    (folder := project.folder / "ours").mkdir()
    (folder / "a.csv").write_text("concept_id,name\n1,a\n")
    (folder / "b.json").write_text('[{"concept_id": 2, "name": "b"}]')
    source = "sources.ours={format: table, path: ours}"
    with monkeypatch.context() as earlier:
        earlier.setattr(Table, "version", 1)
        project.opened(source)
    for more, count in ([], 1), (["take_corrections=true"], 2):
        assert len(project.plan(source, *more).tables["ours"].files) == count


def test_a_fine_tuning_is_told_once_that_its_dictionarys_reader_was_corrected(keblm, monkeypatch):
    write_tasks(Path())
    command = "finetune", "linking.yaml", "--model", "backbone", "--out", "out", "steps=1"
    assert "corrected" not in keblm(*command, "dictionary=terms.obo").err
    monkeypatch.setattr(Obo, "version", Obo.version + 1)
    assert "the format obo has been corrected" in keblm(*command, "dictionary=terms.obo").err
    assert "corrected" not in keblm(*command, "dictionary=terms.obo").err
    assert len(list(Path("out/trials").iterdir())) == 1


def test_a_new_run_gets_the_corrected_version_without_a_word(keblm, project, monkeypatch):
    uncorrected = project.plan()
    monkeypatch.setattr(Obo, "version", Obo.version + 1)
    assert project.plan().tables["terms"].folder != uncorrected.tables["terms"].folder
    finished(project, keblm)
    assert "correction" not in keblm("run", "recipe.yaml").err


@pytest.fixture
def hub(project, monkeypatch):
    """The project's backbone, as `our/model` on a hub. The test moves its branches."""
    branches, find = {"main": "a" * 40, "v2": "c" * 40}, loading.find_backbone

    def on_the_hub(name, revision, plain=False):
        assert name == "our/model"
        commit = branches.get(revision or "main", revision)
        return replace(find(str(project.folder / "backbone")), revision=commit, fingerprint=commit)

    monkeypatch.setattr(loading, "find_backbone", on_the_hub)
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


def test_a_run_keeps_its_backbones_pooling_when_the_hub_is_not_there(project, hub, monkeypatch):
    keys = *CONTRASTIVE, "backbone=our/model", "consolidate={}"
    (stated := project.folder / "pooling.json").write_text('{"pooling_mode": "cls"}')
    monkeypatch.setattr(pooling, "_from_the_hub", lambda *_: stated)
    first = project.opened(*keys)
    monkeypatch.setattr(pooling, "_from_the_hub", lambda *_: None)
    assert (first.final.pooling, first.recipe.consolidate.fusion) == ("first", "mean")
    assert describe(project.plan(*keys)) == describe(first)
    assert Project(project.folder, "new").plan(*keys).recipe.consolidate.fusion == "learned"
