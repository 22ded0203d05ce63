"""The recipes that we ship."""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.generate import write_umls
from keblm_ray.runs.recipe import load_recipe
from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_grid, load_task

JOBS = Path(__file__).parents[2] / "jobs"
SUITE = list(JOBS.glob("tasks/suite/*.yaml"))


def test_the_papers_recipe(tmp_path):
    write_umls(tmp_path, 50)
    overrides = [f"sources.umls.path={tmp_path}", "backbone=allenai/scibert_scivocab_uncased"]
    recipe = load_recipe(Location.of(JOBS / "paper.yaml"), overrides)
    assert (recipe.consolidate.replay, recipe.reduction_factor) == (0, 4)
    assert recipe.adapters["descriptions"].batch_size % 7 == recipe.consolidate.batch_size % 8 == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bert", (5e-5, 32, 18, 150, 0)), ("albert", (2e-5, 16, 10, 128, 10_000))],
)
def test_the_clinical_recipes(tmp_path, name, settings):
    write_umls(tmp_path, 50)
    file = Location.of(JOBS / f"clinical-kb-{name}.yaml")
    joint = load_recipe(file, [f"sources.umls.path={tmp_path}"]).joint
    own = joint.lr, joint.batch_size, joint.examples_per_step, joint.max_length, joint.sgd_steps
    assert own == settings


@pytest.mark.parametrize(
    "name", ["open-data", "joint-open-data", "linker", "diseases", "phenotypes"]
)
def test_an_open_recipe_uses_each_of_its_sources(tmp_path, name):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs")  # Away from any data in the checkout.
    # A table is the one kind of source that a recipe opens as it loads.
    term = {"id": "2", "name": "flu", "synonyms": ["grippe"], "relations": {"is_a": ["1"]}}
    mondo = tmp_path / "data/mondo/mondo.json.gz"
    mondo.parent.mkdir(parents=True)
    mondo.write_bytes(gzip.compress(json.dumps([term]).encode()))
    (corpus := tmp_path / "data/tables/corpus.jsonl").parent.mkdir()
    corpus.write_text(json.dumps({"doc_id": "1", "text": "Flu.", "source": "pubmed"}))
    recipe = load_recipe(Location.of(jobs / f"{name}.yaml"))
    assert {name for stage in recipe.datasets for name in recipe.sources_of(stage)} == set(
        recipe.sources
    )
    assert "umls" not in {source.format for source in recipe.sources.values()}


def test_the_suite_has_a_dev_split_in_every_task_and_adds_no_mentions():
    tasks = [load_task(Location.of(file)) for file in SUITE]
    assert Counter(task.task for task in tasks) == {"linking": 6, "similarity": 3, "annotation": 3}
    assert all(task.test and (task.dev or task.dev_share) for task in tasks)
    assert not any(getattr(task, "add_mentions", False) for task in tasks)


@pytest.mark.parametrize(
    "file", sorted(set(JOBS.glob("tasks/**/*.yaml")) - set(SUITE)), ids=lambda file: file.stem
)
def test_a_task_file_has_its_papers_grid(file):
    grid = load_grid(Location.of(file))
    is_one_point = file.parent.name == "small" or grid.task.task == "tagging"
    assert len(grid.points) == (1 if is_one_point else {"linking": 8, "pairs": 36}[grid.task.task])


@pytest.mark.parametrize("name", ["paper", "clinical-kb-bert", "clinical-kb-albert"])
def test_a_papers_recipe_spells_out_all_that_decides_what_is_learnt(tmp_path, name):
    write_umls(tmp_path, 50)
    recipe = load_recipe(Location.of(JOBS / f"{name}.yaml"), [f"sources.umls.path={tmp_path}"])
    only_scoring = {"held_out", "candidates", "held_out_negatives", "precision", "int8"}
    for stage in recipe.stages.values():
        unused = {"replay_batch_size", "replay_examples", "replay_weight"}
        unused |= set() if getattr(stage, "sgd_steps", 0) else {"sgd_lr"}
        assert stage.int8 is False
        assert not stage.fingerprint_extra, "it is a contrastive stage"
        assert stage.learning_keys() - only_scoring - unused <= stage.model_fields_set
    if not recipe.joint:
        assert {"method", "reduction_factor"} <= recipe.model_fields_set
        synonyms, relations = recipe.adapters["synonyms"], recipe.adapters["relations"]
        assert (synonyms.alpha, synonyms.beta, synonyms.base, synonyms.epsilon) == (2, 50, 0.5, 0.2)
        assert (synonyms.pairs_per_concept, synonyms.max_length, synonyms.lr) == (50, 25, 5e-5)
        assert (relations.negatives, relations.margin) == (8, 1)
