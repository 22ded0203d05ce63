"""The demo's recipe and its real data. `make demo` runs the rest."""

from pathlib import Path

import pytest
from pyhpo.parser.obo import terms_from_file

from keblm_ray.pretrain.demo import demo_recipe
from keblm_ray.runs.folder import RunFolder
from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_evaluators

FIRST_RECIPE = """
backbone: google/bert_uncased_L-2_H-128_A-2
sources:
  hpo: {format: obo, path: /an/earlier/environment/hp.obo}
  annotations: {format: hpoa, path: /an/earlier/environment/phenotype.hpoa}
adapters:
  synonyms: {objective: synonyms, sources: [hpo], batch_size: 128, steps: 600, lr: 0.008}
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    run = RunFolder(Location.of(tmp_path_factory.mktemp("demo")))
    return demo_recipe(run, ["adapters.synonyms.steps=7"])


def test_overrides_reach_the_demo(recipe):
    assert recipe.adapters["synonyms"].steps == 7
    assert list(recipe.adapters) == ["descriptions", "relations", "synonyms"]


def test_the_ontology_is_read_as_pyhpo_reads_it(recipe):
    tables = recipe.sources["hpo"].read().tables
    folder = str(Path(recipe.sources["hpo"].path).parent)
    terms = [term for term in terms_from_file(folder) if not term.get("is_obsolete")]
    concepts = {row["concept_id"]: row["name"] for row in tables["concepts"].to_pylist()}
    assert concepts == {term["id"]: " ".join(term["name"].split()) for term in terms}
    triples = {(row["head_id"], row["tail_id"]) for row in tables["triples"].to_pylist()}
    assert triples == {(t["id"], line.split()[0]) for t in terms for line in t.get("is_a", [])}
    assert len(triples) > 20_000


def test_its_task_is_fixed_and_its_dictionary_has_only_preferred_names(recipe):
    [task] = load_evaluators(recipe.evaluate[:1], "dev")
    dictionary, mentions = task.data.dictionaries["dev"], task.data.splits["dev"]
    assert len(dictionary.names) == len(dictionary.concepts)
    assert (len(mentions), sum(each.is_unseen for each in mentions)) == (1340, 1128)
    assert recipe.exclude_task_names


def test_its_other_task_has_inclusion_terms_as_the_package_reads_them(recipe):
    import simple_icd_10_cm as icd  # It parses its XML as it is imported.

    [task] = load_evaluators(recipe.evaluate[1:], "dev")
    mentions = task.data.splits["dev"]
    assert len(mentions) > 1000
    for mention in mentions:
        [code] = mention.concepts
        listed = icd.get_inclusion_term(code) + icd.get_includes(code)
        assert mention.text in {" ".join(term.split()) for term in listed}
    assert {source.format for source in recipe.sources.values()} == {"obo", "hpoa"}


def test_a_demo_of_the_first_release_keeps_its_recipe(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "recipe.yaml").write_text(FIRST_RECIPE)
    older = demo_recipe(RunFolder(Location.of(tmp_path)))
    synonyms = older.adapters["synonyms"]
    assert (older.method, older.evaluate, synonyms.steps, synonyms.lr) == ("keblm", [], 600, 8e-3)
    assert all(Path(source.path).exists() for source in older.sources.values())
