"""A joint recipe: its plan, its model, and the commands that take that model."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForPreTraining, AutoTokenizer

from keblm_ray.data.batches import held_out_batches
from keblm_ray.errors import InputError
from keblm_ray.finetuning.commands import plan_text_only
from keblm_ray.model.fused import BACKBONE
from keblm_ray.model.loader import SavedModel
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.store import Location
from keblm_ray.tasks.grid import load_grid
from keblm_ray.train.learners import make_learner
from tests.project import CPU, JOINT, Project, finish_at_random, infer, scramble, whole_batches
from tests.tasks.corpora import write_tasks


def published(project, *overrides):
    project.opened(JOINT, *overrides)
    plan = project.prepared(JOINT, *overrides)
    finish_at_random(plan.final, 0)
    plan.run.write_recipe(plan.recipe)
    publish_model(plan)
    return plan


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("consolidate.steps=1", "consolidate: a joint recipe has no adapters"),
        ("adapters.a.objective=synonyms", "adapters: a joint recipe has no adapters"),
        ("joint=null", "adapters: this key is required, or else joint"),
        ("joint.sources=[terms]", "joint.sources: there is no such key here"),
        ("joint.texts=[terms]", "joint.texts: .*Did you mean text"),
        ("joint.text=[diseases]", "joint.text: it needs a documents table"),
        ("joint.knowledge=[umls]", "joint.knowledge: umls is none of the sources"),
        ("joint.batch_size=3", "joint: batch_size and ratio must leave two"),
        ("joint.batch_size=1000", "joint.batch_size: 1,000 takes more than the 117"),
        ("joint.weights={words: 0, pairs: 0, triples: 0}", "joint.weights: at least one"),
        ("joint.sgd_steps=60", "joint.sgd_steps: they leave Adam none of the 60 steps"),
    ],
)
def test_a_mistake_names_its_key(shared_project, override, message):
    with pytest.raises(InputError, match=message):  # noqa: PT012
        plan = shared_project().prepared(JOINT, override)
        plan.steps(plan.final)


def test_a_backbone_without_a_head_for_pairs_is_refused(shared_project):
    with pytest.raises(InputError, match="needs the sentence-pair head of BERT or ALBERT"):
        shared_project("roberta").plan(JOINT)


def test_the_fingerprint_follows_the_triples_and_not_the_workers(shared_project):
    def identity(*overrides):
        return shared_project().plan(JOINT, *overrides).final.fingerprint

    assert identity() == identity("joint.workers=2", "joint.knowledge=[diseases, terms]")
    changes = "knowledge=[terms]", "knowledge=[]", "pairs=order", "weights.triples=0"
    assert len({identity(), *(identity(f"joint.{each}") for each in changes)}) == 5


@pytest.mark.parametrize("model_type", ["bert", "albert"])
def test_stock_transformers_load_the_model_and_its_tokens(tmp_path, model_type):
    project = Project.create(tmp_path, model_type)
    stage, folder = published(project).final, project.out / "model"
    learner = scramble(make_learner(stage, CPU))
    whole, report = AutoModelForPreTraining.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(whole.state_dict(), learner.fused.model.state_dict())

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    batch, *_ = held_out_batches(stage)["joint.knowledge"]
    store = stage.datasets[1].store
    [triple], names = store.held_out()[:1].to_pylist(), store.lookup()["nodes"]["name"]
    token = json.loads((folder / "manifest.json").read_text())["joint"]["tokens"][
        triple["relation"]
    ]
    inputs = tokenizer(
        f"{names[triple['head']]} {token} {names[triple['tail']]}", return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == batch.ids[: batch.lengths[0]].tolist()
    head = load_file(folder / "heads/triples.safetensors")
    torch.testing.assert_close(
        torch.nn.functional.linear(model(**inputs).last_hidden_state[0, 0], **head),
        learner.fused.head.triples(infer(learner, BACKBONE)(batch))[0],
    )


def test_the_model_is_a_backbone_for_adapters_and_for_another_joint_run(project):
    size = published(project).final.backbone.tokenizer.size
    shutil.move(project.out / "model", project.folder / "joint")
    stage = project.stage("consolidate", "backbone=joint")
    assert stage.backbone.has_head
    assert stage.backbone.tokenizer.size == size + 2
    assert stage.backbone.tokenizer(["[relation: is a]"], 48).ids.max() < size
    learner = make_learner(stage, CPU)
    sum(map(learner.loss, whole_batches(stage, 0, 2))).backward()
    assert all(weight.grad.any() for weight in learner.weights.values() if weight.ndim > 1)

    stored = load_file(project.folder / "joint/model.safetensors")
    again = make_learner(project.stage("joint", JOINT, "backbone=joint"), CPU)
    for model in (learner.fused.model, again.fused.model):
        embeddings = model.get_input_embeddings().weight
        assert torch.equal(embeddings, stored["bert.embeddings.word_embeddings.weight"])


def test_one_kind_of_model_replaces_the_other_whole(project):
    published(project)
    publish_model(project.finished())
    entries = {entry.name for entry in (project.out / "model").iterdir()}
    assert entries == {
        "manifest.json",
        "README.md",
        "adapters",
        "fusion",
        "heads",
        "tokenizer",
        "backbone",
    }


def test_text_alone_adds_no_token(project):
    stage = published(project, "joint.knowledge=[]").final
    assert set(make_learner(stage, CPU).after(held_out_batches(stage))) == {
        "document_loss",
        "pair_accuracy",
    }
    assert (
        len(AutoTokenizer.from_pretrained(project.out / "model")) == stage.backbone.tokenizer.size
    )


@pytest.mark.parametrize("tune", ["all", "fusion"])
def test_it_fine_tunes_like_any_encoder(keblm, project, tune):
    published(project)
    write_tasks(project.folder)
    options = "--model", "runs/recipe", "--out", "tuned", "epochs=1", f"tune={tune}"
    keblm("finetune", "tagging.yaml", *options)
    shutil.rmtree(project.out)
    scores = keblm("evaluate", "tagging.yaml", "--model", "tuned").out
    assert json.loads(scores) == json.loads((project.folder / "tuned/scores.json").read_text())


def test_an_ablation_of_what_is_no_longer_the_run_is_refused(keblm, project):
    published(project)
    write_tasks(project.folder)
    command = "ablate", "tagging.yaml", "--out", "ablation", "--run"
    shutil.copytree(project.out / "model", project.folder / "copy")
    assert "give the run that made copy" in keblm(*command, "copy", status=2).err
    with (project.folder / "terms.obo").open("a") as file:
        file.write("\n[Term]\nid: X:1\nname: new\n")
    assert "have changed since its model" in keblm(*command, "runs/recipe", status=2).err
    assert not (project.folder / "ablation").exists()


def test_the_control_reads_the_runs_examples_and_never_writes_there(project):
    published(project)
    write_tasks(project.folder)
    grid, out = load_grid(Location.of(project.folder / "tagging.yaml")), project.folder / "ablation"
    for owner in (project.out, out / "text-only"):
        plan = plan_text_only(SavedModel.from_pretrained(str(project.out)), grid, Location.of(out))
        assert {dataset.store.folder.parent.path for dataset in plan.datasets} == {
            str(owner / "examples")
        }
        shutil.rmtree(project.out / "tables", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.cluster
def test_two_workers_learn_both_and_the_run_is_ablated(project):
    settings = "steps=300", "workers=2", "zero=2", "sgd_steps=5", "activation_checkpointing=true"
    done = project.keblm(
        "run", "joint.yaml", "--out", "runs/recipe", *(f"joint.{each}" for each in settings)
    )
    before, after = (project.summary()["joint"][when] for when in ("before", "after"))
    assert after["document_loss"] < before["document_loss"] - 1
    assert after["triple_accuracy"] > 0.65
    assert re.search(rf"triple_accuracy +\S+ +{after['triple_accuracy']:.1%}", done.stdout)
    assert "kidney" not in (project.out / "run.log").read_text() + done.stderr

    write_tasks(project.folder)
    model = (project.out / "model/model.safetensors").read_bytes()
    options = "--run", "runs/recipe", "--out", "ablation", "epochs=1", "workers=1"
    project.keblm("ablate", "tagging.yaml", *options)
    rows = json.loads((project.folder / "ablation/ablation.json").read_text())["rows"]
    assert [(name, row["settings"]["span_correction"]) for name, row in rows.items()] == [
        ("full", False),
        ("full-with-span-correction", True),
        ("text-only", False),
        ("backbone", False),
    ]
    control = json.loads((project.folder / "ablation/text-only/summary.json").read_text())
    assert control["stages"]["joint"]["tokens"] == project.summary()["joint"]["tokens"]
    assert control["stages"]["joint"]["after"]["triple_accuracy"] < 0.6
    assert not (project.folder / "ablation/text-only/examples").exists()
    assert (project.out / "model/model.safetensors").read_bytes() == model
