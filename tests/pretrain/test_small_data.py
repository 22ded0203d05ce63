"""A recipe that sets no key trains on a small vocabulary."""

import itertools

import pytest
import yaml

import keblm_ray
from keblm_ray.data.batches import make_steps
from keblm_ray.errors import InputError
from tests.ontology import PARTS, QUALITIES
from tests.project import Project

pytestmark = pytest.mark.usefixtures("one_worker")
CONCEPTS = list(itertools.product(QUALITIES[:5], PARTS[:6]))
NAMES = {"format": "table", "path": "names.csv"}
TERMS = {"format": "obo", "path": "terms.obo"}
EVERY_KIND = "descriptions", "relations", "synonyms"


def write_recipe(project, source, *objectives, **keys):
    adapters = {name: {"objective": name} for name in objectives}
    recipe = {"backbone": "backbone", "device": "cpu", "sources": {"terms": source}}
    recipe |= {"adapters": adapters} if adapters else {}
    (project.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | keys))


def write_names(project):
    rows = [
        f"C{number},{quality[style]} {part[style]}"
        for number, (quality, part) in enumerate(CONCEPTS)
        for style in (0, 1)
    ]
    (project.folder / "names.csv").write_text("\n".join(["concept_id,name", *rows]))


def write_terms(project, *tags):
    """Writes thirty terms, each with its id, name and parent, and the lines with these tags."""
    remark = "\ncomment: The mapping is confirmed." * ("comment" in tags)
    stanzas = [f"[Term]\nid: P:{part[0]}\nname: {part[0]}{remark}" for part in PARTS[:6]]
    for number, (quality, part) in enumerate(CONCEPTS):
        lines = {
            "def": f'"The {part[1]} is {quality[1]}." []',
            "synonym": f'"{quality[1]} {part[1]}" EXACT []',
            "comment": "The mapping is confirmed.",
        }
        more = "".join(f"\n{tag}: {lines[tag]}" for tag in tags)
        name = f"{quality[0]} {part[0]}"
        stanzas.append(f"[Term]\nid: X:{number}\nname: {name}\nis_a: P:{part[0]}{more}")
    (project.folder / "terms.obo").write_text("\n\n".join(stanzas) + "\n")


def assert_trains_once(keblm, project, trained, stages):
    """Runs the recipe, and then the one that the run has stored, with all its defaults."""
    project.opened()
    for stage in (plan := project.prepared()).stages:
        assert plan.steps(stage) > 0
    keblm("run", "recipe.yaml")
    keblm("run", str(project.out / "recipe.yaml"))
    assert trained == stages
    assert keblm_ray.load(str(project.out / "model")).embed(["big kidney"]).shape[0] == 1


@pytest.mark.parametrize(
    "keys", [{}, {"consolidate": {"fusion": "mean"}}, {"method": "keblm"}], ids=str
)
def test_a_list_of_names_and_one_adapter_give_a_model(keblm, project, without_ray, keys):
    write_names(project)
    write_recipe(project, NAMES, "synonyms", **keys)
    assert_trains_once(keblm, project, without_ray, ["synonyms", "consolidate"])


@pytest.mark.parametrize("method", ["contrastive", "keblm"])
@pytest.mark.parametrize(
    ("tags", "objectives"),
    [
        ((), ("relations", "triples")),
        (("def", "synonym"), EVERY_KIND),
        (("synonym", "comment"), ("synonyms",)),
    ],
)
def test_thirty_terms_are_enough(project, method, tags, objectives):
    write_terms(project, *tags)
    write_recipe(project, TERMS, *objectives, method=method)
    plan = project.prepared()
    for stage in plan.stages:
        for step in make_steps(stage, 0, min(plan.steps(stage), 10)):
            assert len(step.batch.lengths) % step.examples == 0
            assert step.examples >= stage.objective.batch_size


def documents_of(plan):
    store = plan.final.store
    tables = store.train_file(0).read_table(), store.held_out()
    return {text for table in tables for text in table["text"].to_pylist()}


def test_definitions_and_preferred_names_stand_in_for_documents(project):
    assert all(text.startswith("A ") for text in documents_of(project.prepared()))
    write_terms(project, "def", "synonym")
    expected = {formal for formal, _ in PARTS[:6]}
    for quality, part in CONCEPTS:
        expected |= {f"{quality[0]} {part[0]}", f"The {part[1]} is {quality[1]}."}
    assert documents_of(project.prepared("adapters.relations.sources=[terms]")) == expected


@pytest.mark.parametrize("notes", [1, 40])
def test_every_sentence_of_a_long_note_is_an_example(project, notes):
    (project.folder / "notes").mkdir()
    for note in range(notes):
        text = " ".join(f"Sentence {line} of note {note} ends here." for line in range(200))
        (project.folder / f"notes/{note}.txt").write_text(text)
    source = "sources.notes={format: text, path: notes}"
    store = project.prepared(source, "consolidate.sources=[notes]").final.store
    train, held_out = (
        t["text"].to_pylist() for t in (store.train_file(0).read_table(), store.held_out())
    )
    assert max(map(len, train + held_out)) <= 2048
    if notes == 1:
        assert "".join(train + held_out).count("ends here.") == 200
    else:  # A note is held out whole, and scored on one passage.
        assert "".join(train).count("ends here.") == 200 * (notes - len(held_out))


def test_a_vocabulary_beside_documents_is_no_source_of_documents(project):
    write_names(project)
    more = "sources.names={format: table, path: names.csv}"
    assert project.recipe(more).sources_of("consolidate") == ["terms"]
    with pytest.raises(InputError, match="needs a documents table, but names has only"):
        project.recipe(more, "consolidate.sources=[terms, names]")


def test_joint_pretraining_takes_text_alone(project):
    (project.folder / "notes.txt").write_text("".join(f"big {a} . small {b}\n" for a, b in PARTS))
    write_recipe(project, {"format": "text", "path": "notes.txt"}, joint={})
    plan = project.prepared()
    assert plan.recipe.joint.knowledge == []
    assert len(next(make_steps(plan.final, 0, plan.steps(plan.final))).batch.lengths) == 32


@pytest.mark.parametrize(
    ("workers", "size"),
    [(2, 128), (3, 129), (6, 132), ("[3, 4]", 128), (200, 200)],
)
def test_a_default_batch_suits_the_workers(shared_project, tmp_path, workers, size):
    project = Project(shared_project().folder, uri=str(tmp_path / "run"))
    keys = "method=contrastive", "adapters={synonyms: {objective: synonyms}}"
    plan = project.opened(*keys, f"adapters.synonyms.workers={workers}")
    [adapter] = plan.adapters
    assert adapter.objective.batch_size == size
    assert size % adapter.objective.fewest_workers == 0
    assert project.plan(*keys).adapters[0].fingerprint == adapter.fingerprint


def test_a_stage_that_has_begun_keeps_its_batch_and_takes_fewer_workers(project, caplog):
    write_names(project)
    write_recipe(project, NAMES, "synonyms")
    [begun] = project.opened().adapters
    begun.checkpoint_file.write_bytes(b"")
    [adapter] = project.plan("adapters.synonyms.workers=6").adapters
    assert (adapter.fingerprint, adapter.objective.workers) == (begun.fingerprint, 4)
    assert "takes 4 workers" in caplog.text
