"""`start_from`, with the stages trained in this process."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from keblm_ray.errors import InputError
from keblm_ray.model.manifest import Manifest
from keblm_ray.pretrain.driver import open_run
from keblm_ray.pretrain.plan import make_plan
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.runs.status import StageStatus, Status
from keblm_ray.store import Location
from keblm_ray.train.learners import make_learner
from tests.backbones import save_backbone
from tests.ontology import stanzas
from tests.project import CONTRASTIVE, CPU, JOINT, Project, everywhere, finish_at_random
from tests.releases.record import unpack
from tests.releases.test_releases import files_in

START = "start_from=runs/earlier"
MENTIONS = "adapters.mentions={objective: mentions, sources: [terms], batch_size: 4}"


def publish(project, *overrides):
    """Makes `runs/earlier` a finished run with random weights."""
    earlier = replace(project, run="earlier")
    earlier.opened(*overrides)
    publish_model(plan := earlier.finished(*overrides))
    return plan


def retrain(plan, name):
    finish_at_random(next(stage for stage in plan.stages if stage.name == name), seed=9)
    publish_model(plan)


def fingerprints(plan):
    return {stage.name: stage.fingerprint for stage in plan.stages}


def continued(plan):
    return [stage.name for stage in plan.stages if stage.start]


def assert_starts_as(stage, model):
    """Compares every weight that the stage trains with the files of the earlier model."""
    learner = make_learner(stage, CPU)
    folder = "fusion" if stage.name == "consolidate" else f"adapters/{stage.name}"
    [file] = (model / folder).glob("*.safetensors")
    head = model / f"heads/{stage.name}.safetensors"
    stored = {f"model.{key}": weight for key, weight in load_file(file).items()}
    stored |= {f"head.{k}": w for k, w in (load_file(head) if head.exists() else {}).items()}
    torch.testing.assert_close({k: w.detach() for k, w in learner.weights.items()}, stored)


@pytest.fixture(scope="module")
def with_earlier(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("start"))
    publish(project, MENTIONS)
    return project


@pytest.fixture
def project(with_earlier, tmp_path):
    return Project(shutil.copytree(with_earlier.folder, tmp_path / "project"))


def test_adapters_heads_and_the_fusion_start_from_the_earlier_weights(project):
    plan = project.plan(START, MENTIONS)
    plan.start.copy_weights()
    assert continued(plan) == list(fingerprints(plan))
    for name in continued(plan):
        assert_starts_as(
            project.stage(name, START, MENTIONS), project.folder / "runs/earlier/model"
        )


def test_only_what_both_runs_have_goes_on(project):
    plan = project.plan(START, "adapters.more={objective: synonyms, sources: [terms]}")
    assert continued(plan) == ["descriptions", "relations", "synonyms"]
    assert plan.start.describe(plan.recipe).endswith(
        "These adapters are new: more. These of earlier are left out: mentions."
    )
    assert "consolidate" in continued(project.plan(START))  # The finder is not fused.


@pytest.mark.parametrize(("before", "now"), [("mean", "learned"), ("learned", "mean")])
def test_a_mean_is_no_fusion_to_start_from_and_starts_from_none(project, before, now):
    publish(project, *CONTRASTIVE, f"consolidate.fusion={before}")
    plan = project.plan(START, *CONTRASTIVE, f"consolidate.fusion={now}")
    assert continued(plan) == ["descriptions", "relations", "synonyms"]


def test_fingerprints_follow_the_weights_and_not_their_place(project):
    first = fingerprints(project.plan(START))
    assert not set(first.values()) & set(fingerprints(project.plan()).values())
    shutil.copytree(project.folder / "runs/earlier/model", project.folder / "sent to us")
    for other in ("sent to us", "runs/earlier/model/", f"file://{project.folder}/runs/earlier"):
        assert fingerprints(project.plan(f"start_from={other}")) == first

    retrain(replace(project, run="earlier").plan(MENTIONS), "relations")
    changed = {name for name, _ in fingerprints(project.plan(START)).items() - first.items()}
    assert changed == {"relations", "consolidate"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backbone=other"], "backbone: other is not the backbone of start_from's earlier"),
        (["backbone=electra"], "Set backbone to the folder backbone"),
        (["reduction_factor=2"], "reduction_factor: it is 2, and start_from's earlier has 4"),
        (CONTRASTIVE, "method: it is contrastive, .* Set it to keblm"),
        (["adapters.synonyms.objective=triples"], "learnt synonyms. Give it another name"),
        (["adapters={a: {objective: synonyms}}"], "shares no adapter's name"),
        (["adapters.synonyms.held_out.seed=1"], "synonyms.held_out.seed: .* has trained on"),
        (["consolidate.held_out.share=0.3"], "consolidate.held_out.share: .* Set it to 0.2"),
        (["adapters.relations.held_out.limit=1001"], "relations.held_out.limit: it is 1001"),
        (["sources.terms.namespace=x", "sources.diseases.namespace=x"], "terms.namespace"),
        (["start_from=runs/erlier"], "start_from: .*erlier does not exist"),
        (["start_from=backbone"], "neither a run's folder nor a run's model"),
        (["start_from=terms.obo"], "neither a run's folder nor a run's model"),
    ],
)
def test_what_does_not_fit_is_refused(project, overrides, message):
    other = shutil.copytree(project.folder / "backbone", project.folder / "other")
    weights = (other / "model.safetensors").read_bytes()
    middle = len(weights) // 2
    (other / "model.safetensors").write_bytes(weights[:middle] + bytes(8) + weights[middle + 8 :])
    if "backbone=electra" in overrides:
        save_backbone(project.folder / "electra", "electra")
    with pytest.raises(InputError, match=message):
        project.plan(START, *overrides)


@pytest.mark.parametrize("command", ["run", "plan", "check", "prepare"])
def test_each_command_refuses_before_it_writes(keblm, project, command):
    stored = files_in("runs")
    if command != "prepare":  # It needs no backbone.
        assert "has 4" in keblm(command, "recipe.yaml", START, "reduction_factor=2", status=2).err
    for start, out in [("", ""), ("", "/next"), ("/model", ""), ("/model", "/model/next")]:
        arguments = START + start, "--out", f"runs/earlier{out}"
        assert "is never changed" in keblm(command, "recipe.yaml", *arguments, status=2).err
    assert files_in("runs") == stored


def test_a_joint_recipe_an_unfinished_run_and_a_damaged_model_are_refused(project):
    with pytest.raises(InputError, match="start_from: it is for adapters"):
        project.plan(JOINT, START)
    (project.folder / "runs/earlier/model/heads/mentions.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"mentions\.safetensors is missing or damaged"):
        project.plan(START)
    shutil.rmtree(project.folder / "runs/earlier/model")
    with pytest.raises(InputError, match="earlier has no model yet"):
        project.plan(START)


def test_the_models_own_copy_of_its_backbone_serves_too(project):
    assert continued(project.plan(START, "backbone=runs/earlier/model/backbone"))


def test_a_backbone_from_the_hub_stays_at_the_earlier_commit(project, monkeypatch):
    backbone, file = project.plan().backbone, project.folder / "runs/earlier/model/manifest.json"
    hub = {"backbone": "makers/encoder", "revision": "first"}
    file.write_text(json.dumps(json.loads(file.read_text()) | hub))

    def on_the_hub(name, revision):
        return replace(backbone, revision=revision or "newest", fingerprint=revision or "newest")

    monkeypatch.setattr("keblm_ray.model.loader.find_backbone", on_the_hub)
    monkeypatch.setattr("keblm_ray.model.sentence_files.with_published_modules", lambda b: b)
    assert project.plan(START, "backbone=makers/encoder").recipe.revision == "first"
    with pytest.raises(InputError, match="Set backbone to makers/encoder, and revision to first"):
        project.plan(START, "backbone=makers/encoder", "revision=newest")


def test_a_smaller_release_holds_out_nothing_that_was_trained_on(project):
    """Half the concepts would otherwise get twice the share, to reach the limit."""
    limit = everywhere("held_out={share: 0.5, limit: 20}")
    earlier = publish(project, *limit).adapters[-1].store
    trained = set(earlier.train_file(0).read_table()["concept_id"].to_pylist())
    (project.folder / "terms.obo").write_text("\n\n".join(list(stanzas())[:80]))

    def held_out(*overrides):
        store = project.stage("synonyms", *limit, *overrides).store
        return set(store.held_out()["concept_id"].to_pylist())

    assert held_out() & trained
    assert held_out(START)
    assert not held_out(START) & trained


def test_a_stage_whose_length_is_open_makes_a_quarter_or_the_share_that_is_new(project):
    open_length = *CONTRASTIVE, *everywhere("steps=null"), *everywhere("batch_size=2")

    def steps(*overrides):
        plan = project.prepared(*open_length, *overrides)
        return {stage.name: plan.steps(stage) for stage in plan.stages}

    publish(project, *open_length)
    assert steps()["synonyms"] == 300
    assert steps(START) == {name: math.ceil(usual / 4) for name, usual in steps().items()}
    assert steps(START, "adapters.synonyms.steps=300")["synonyms"] == 300
    new = "adapters.more={objective: synonyms, batch_size: 2}"
    assert steps(START, new)["more"] == steps(new)["more"]

    terms = project.folder / "terms.obo"
    twins = re.sub(r'(name: |synonym: ")', r"\1twin ", "\n\n".join(stanzas()).replace("XP:", "YP:"))
    terms.write_text(f"{terms.read_text()}\n{twins}")
    assert steps(START)["synonyms"] == pytest.approx(steps()["synonyms"] / 2, abs=1)


def test_a_rate_that_is_left_open_is_a_third_and_stays_so_in_the_runs_recipe(project):
    keys = "adapters.synonyms.lr=null", "adapters.more={objective: synonyms}"
    plan = project.opened(START, *keys)
    rates = {name: adapter.lr for name, adapter in plan.recipe.adapters.items()}
    assert rates["synonyms"] == pytest.approx(rates["more"] / 3, rel=0.02)
    assert rates["relations"] == 1e-2
    plan.run.write_recipe(plan.recipe)
    again = make_plan(*open_run(plan.run.recipe.uri, (), out=None))
    assert fingerprints(again) == fingerprints(plan)


@pytest.mark.usefixtures("one_worker")
def test_a_run_says_where_it_started_and_outlives_the_earlier_one(keblm, without_ray, project):
    earlier = files_in("runs/earlier")
    assert "start from the weights of earlier" in keblm("run", "recipe.yaml", START).err
    assert files_in("runs/earlier") == earlier
    assert "weights of earlier: descriptions, rel" in Path("runs/recipe/report.html").read_text()
    card = Path("runs/recipe/model/README.md").read_text()
    assert "It started from the weights of earlier (" in card
    assert "| diseases, through earlier | hpoa | diseases.hpoa | The licence of" in card
    assert str(project.folder).encode() not in b"".join(files_in("runs/recipe/model").values())

    model = files_in("runs/recipe/model")
    shutil.move("runs/earlier", "elsewhere")
    assert "from its own copy" in keblm("run", "runs/recipe/recipe.yaml").err
    assert (files_in("runs/recipe/model"), len(without_ray)) == (model, 4)
    slower = project.stage("relations", START, "adapters.relations.lr=1e-4")
    assert_starts_as(slower, Path("elsewhere/model"))
    shutil.rmtree("runs/recipe/starts")
    failed = keblm("run", "recipe.yaml", START, "adapters.relations.lr=1e-4", status=2)
    assert "Put it back, or the model of start_from" in failed.err

    third = replace(project, run="third")
    third.plan("start_from=runs/recipe").start.copy_weights()
    publish_model(third.finished("start_from=runs/recipe"))
    entries = Manifest.read(Location.of("runs/third/model/manifest.json")).started_from
    assert [entry.name for entry in entries] == ["recipe", "earlier"]


def test_new_weights_wait_until_the_run_has_finished(project):
    first = project.opened(START)
    at_work = StageStatus(fingerprint="", state="training", step=10, steps=60, workers="")
    status = Status(outcome="stopped", stages={"synonyms": at_work})
    status.write(first.run.root / "status.json")
    retrain(replace(project, run="earlier").plan(MENTIONS), "synonyms")

    kept = project.plan(START)
    assert fingerprints(kept) == fingerprints(first)
    assert "take_new_files=true" in kept.start.note
    taken = fingerprints(project.plan(START, "take_new_files=true"))
    assert taken != fingerprints(first)
    status.model_copy(update={"outcome": "finished"}).write(first.run.root / "status.json")
    assert fingerprints(project.plan(START)) == taken


@pytest.mark.usefixtures("usual_umask")
def test_a_run_is_no_more_readable_than_the_one_that_it_starts_from(project):
    (project.folder / "runs/earlier").chmod(0o700)
    project.opened(START)
    assert project.out.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("archive", "method"), [("format-1", "keblm"), ("format-2-contrastive", "contrastive")]
)
def test_an_earlier_releases_run_serves_as_it_is(tmp_path, archive, method):
    project = replace(unpack(archive, tmp_path), run="later")
    stored, start = (
        files_in(tmp_path / "runs/recipe"),
        ("start_from=runs/recipe", f"method={method}"),
    )
    project.plan(*start).start.copy_weights()
    for name in ("relations", "consolidate"):
        stage = project.stage(name, *start)
        assert_starts_as(stage, tmp_path / "runs/recipe/model")
        assert stage.datasets[0].earlier_rows["triples"] >= 144
    assert files_in(tmp_path / "runs/recipe") == stored
    with pytest.raises(InputError, match="is fine-tuned"):
        project.plan(*start, f"start_from=runs/{'tuned' if method == 'keblm' else 'linker'}")


def test_an_earlier_run_in_an_object_store_serves_too(project, store):
    uri = "s3://bucket/earlier"
    Location.of(project.folder / "runs/earlier/model").copy_to(Location.of(uri) / "model")
    plan = project.plan(f"start_from={uri}")
    assert fingerprints(plan) == fingerprints(project.plan(START))
    plan.start.copy_weights()
    assert_starts_as(project.stage("synonyms", START), project.folder / "runs/earlier/model")
