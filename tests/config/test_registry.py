"""Installed packages add objectives, sources and tasks, and nothing else can name code."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import keblm_ray
from keblm_ray.config import registry
from keblm_ray.errors import InputError
from keblm_ray.objectives.presets import OBJECTIVES
from keblm_ray.runs.schema import recipe_schema
from keblm_ray.sources import FORMATS
from keblm_ray.tasks.base import TASKS
from keblm_ray.train.learners import make_learner
from tests.ontology import PARTS, QUALITIES
from tests.project import CONTRASTIVE, CPU, whole_batches
from tests.tasks.corpora import write_tasks

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/keblm-acronyms"
EXAMPLE_FILES = [EXAMPLE / "pyproject.toml", EXAMPLE / "keblm_acronyms.py"]
ACRONYMS = (
    "sources.ours={format: glossary, path: glossary.txt}",
    "adapters.acronyms={objective: acronyms, sources: [ours], batch_size: 16, steps: 40, lr: 1e-2}",
    "adapters.acronyms.held_out.share=0.2",
)
TASK_PROJECT = """\
[project]
name = "keblm-agreement"
version = "1"
entry-points."keblm_ray.tasks".agreement = "keblm_agreement:Agreement"
"""
TASK_MODULE = """\
from typing import Literal
from keblm_ray import extend

class Agreement(extend.Pairs):
    metrics = ("agreement",)
    task: Literal["agreement"] = "agreement"

    def measure(self, counts):
        return {"agreement": super().measure(counts)["accuracy"]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the manual's example, and a package with a task."""
    folder = tmp_path_factory.mktemp("plugins")
    example, task = shutil.copytree(EXAMPLE, folder / "example"), folder / "task"
    task.mkdir()
    (task / "pyproject.toml").write_text(TASK_PROJECT)
    (task / "keblm_agreement.py").write_text(TASK_MODULE)
    options = "--quiet --no-deps --no-build-isolation --no-index --disable-pip-version-check"
    command = [sys.executable, "-m", "pip", "install", *options.split(), "--target"]
    subprocess.run([*command, folder / "site", example, task], check=True)
    return folder / "site"


@pytest.fixture
def on_path(monkeypatch):
    """Gives a function that makes this process find the packages in a folder."""

    def add(folder):
        monkeypatch.syspath_prepend(folder)
        registry._all_registrations.cache_clear()

    yield add
    registry._all_registrations.cache_clear()


def write_glossary(project):
    lines = [f"{q[0]} {p[0]} = {q[1]} {p[1]}" for q in QUALITIES for p in PARTS]
    (project.folder / "glossary.txt").write_text("\n".join([*lines, "", "fever"]))


def write_package(folder, package, group, name, code):
    """Writes what pip would leave of a package whose module has the same name."""
    info = folder / f"{package}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[keblm_ray.{group}]\n{name} = {package}:Kind\n")
    (folder / f"{package}.py").write_text(code)
    return folder


@pytest.mark.slow
def test_a_plugins_objective_trains_on_ray_workers_from_its_own_source(project, site):
    write_glossary(project)
    keys = "method=contrastive", "adapters={}", *ACRONYMS, "adapters.acronyms.workers=2"
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    project.keblm("run", "recipe.yaml", *keys, "consolidate.steps=10", PYTHONPATH=path)
    stages = project.summary()
    for stage in stages["acronyms"], stages["consolidate"]:
        assert stage["after"]["acronym_loss"] < stage["before"]["acronym_loss"]
    assert "acronyms" not in OBJECTIVES
    assert keblm_ray.load(project.out).embed(["big eye"]).any(), "its model needs no plugin"


@pytest.mark.parametrize(
    "keys", [("adapters.acronyms.pooling=first",), CONTRASTIVE], ids=["keblm", "contrastive"]
)
def test_a_plugins_objective_is_prepared_and_replayed_by_either_method(
    project, site, on_path, keys
):
    on_path(site)
    write_glossary(project)
    stage = project.stage("consolidate", *ACRONYMS, *keys)
    store = stage.adapters[0].store
    assert store.counts().train + store.counts().held_out == 2 * len(QUALITIES) * len(PARTS)
    for pair in store.held_out().to_pylist():
        assert re.fullmatch(r"{}\w* {}\w*".format(*pair["second"]), pair["first"])
    replay = whole_batches(stage, 0, 2)[1]
    assert replay.teacher == 0
    assert make_learner(stage, CPU).loss(replay).isfinite()
    assert {"Acronyms", "Glossary"} <= recipe_schema()["$defs"].keys()


def test_a_plugin_cannot_silently_change_the_pooling_that_synonyms_train(project, site, on_path):
    on_path(site)
    write_glossary(project)
    with pytest.raises(InputError, match="give all of them one pooling"):
        project.plan(*ACRONYMS)


def test_a_plugins_source_serves_as_a_dictionary(project, site, on_path):
    on_path(site)
    write_glossary(project)
    dictionary = {"format": "glossary", "path": project.folder / "glossary.txt"}
    [found] = keblm_ray.load(project.folder / "backbone").link(["fever"], dictionary=dictionary)
    assert "fever" in repr(found)


def test_a_plugins_task_is_fine_tuned_and_a_model_cannot_name_code(keblm, project, site, on_path):
    on_path(site)
    write_tasks(project.folder)
    keblm(
        "finetune", "pairs.yaml", "--model=backbone", "task=agreement", "epochs=1", "--out", "tuned"
    )
    scores = json.loads(Path("tuned/results.json").read_text())["scores"]
    assert list(scores["test"]) == ["agreement"]
    assert keblm_ray.load("tuned").task == "agreement"

    on_path(write_package(project.folder / "site", "unlisted", "other", "x", "1 / 0"))
    manifest = Path("tuned/model/manifest.json")
    manifest.write_text(manifest.read_text().replace('"agreement"', '"unlisted:Kind"'))
    with pytest.raises(InputError, match="'unlisted:Kind' is none of"):
        keblm_ray.load("tuned/model")


@pytest.mark.parametrize("name", ["marking", "marking:Kind", "marking.Kind"])
def test_a_recipe_or_a_task_file_cannot_name_code(keblm, project, on_path, name):
    code = f"open({str(project.folder / 'imported')!r}, 'w')"
    on_path(write_package(project.folder / "site", "marking", "other", "marking", code))
    write_tasks(project.folder)
    for key in ("adapters.synonyms.objective", "sources.terms.format"):
        with pytest.raises(InputError, match=f"{key}: '{name}' is none of"):
            project.recipe(f"{key}={name}")
    command = "finetune", "pairs.yaml", f"task={name}", "--model=backbone", "--out=tuned"
    assert "task:" in keblm(*command, status=2).err
    assert not (project.folder / "imported").exists()


@pytest.mark.parametrize(
    ("package", "code", "problem"),
    [
        ("failing", "import no_such_module", "cannot be imported .*No module named 'no_such_"),
        ("exiting", "raise SystemExit('no GPU')", "cannot be imported .*SystemExit: no GPU"),
        ("unrelated", "Kind = dict", "is no subclass of Objective"),
        (
            "misnamed",
            "from keblm_ray.objectives.triples import Triples as Kind",
            "lacks `objective",
        ),
        (
            "unfinished",
            "from keblm_ray.extend import *\nclass Kind(PairObjective): objective: str = 'odd'",
            "does not define examples, metric, table",
        ),
    ],
)
def test_a_broken_package_harms_only_recipes_that_use_it(project, on_path, package, code, problem):
    on_path(write_package(project.folder / "site", package, "objectives", "odd", code))
    assert project.recipe().adapters
    assert package not in sys.modules
    message = f"adapters.a.objective: 'odd' comes from the package {package}, .*{problem}"
    with pytest.raises(InputError, match=message):
        project.recipe("adapters.a.objective=odd")
    assert "Triples" in recipe_schema()["$defs"]


@pytest.mark.parametrize("content", [b"[keblm_ray.sources]\nodd\n", b"\xff"])
def test_a_package_with_damaged_metadata_harms_nobody(project, on_path, content):
    folder = write_package(project.folder / "site", "damaged", "sources", "odd", "")
    (folder / "damaged-1.dist-info/entry_points.txt").write_bytes(content)
    on_path(folder)
    assert project.recipe().adapters


def test_a_name_that_is_registered_twice_is_refused(project, on_path):
    on_path(write_package(project.folder / "site", "rival", "sources", "hpoa", ""))
    with pytest.raises(InputError, match=r"format: 'hpoa' is .* by keblm-ray and rival"):
        project.recipe()
    assert FORMATS["obo"]


def test_one_package_in_two_folders_is_no_conflict(site, on_path, tmp_path):
    on_path(site)
    on_path(shutil.copytree(site, tmp_path / "again"))
    assert OBJECTIVES["acronyms"].metric == "acronym_loss"


def test_ours_all_load_from_the_checkout_and_from_the_installed_metadata(
    on_path, monkeypatch, tmp_path
):
    in_checkout = [kinds.loadable() for kinds in (OBJECTIVES, FORMATS, TASKS)]
    assert list(map(len, in_checkout)) == [len([*kinds]) for kinds in (OBJECTIVES, FORMATS, TASKS)]
    monkeypatch.setattr(registry, "PYPROJECT", tmp_path / "none.toml")
    on_path(tmp_path)
    assert [kinds.loadable() for kinds in (OBJECTIVES, FORMATS, TASKS)] == in_checkout


def test_a_checkout_overrules_another_release_that_is_installed(on_path, tmp_path):
    """`ray job submit` runs the checkout's code on a node whose image has its own keblm-ray."""
    on_path(write_package(tmp_path / "image", "keblm-ray", "sources", "obo", ""))
    assert FORMATS["obo"].__name__ == "Obo"
    assert "umls" in FORMATS


def test_the_manual_shows_the_whole_example():
    page, files = (ROOT / "docs/extending.md").read_text(), [f.read_text() for f in EXAMPLE_FILES]
    assert re.findall(r"```(?:toml|python)\n(.*?)```", page, re.DOTALL) == files
    assert "".join(files).count("\n") < 80
