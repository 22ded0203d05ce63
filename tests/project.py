"""A user's folder with a recipe, and ways to run it with and without Ray."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from benchmarks.corpus import build_here
from keblm_ray.data.batches import make_steps
from keblm_ray.pretrain.driver import open_run
from keblm_ray.pretrain.plan import make_plan, table_builds
from keblm_ray.runs.folder import RunFolder
from keblm_ray.runs.stage import StageResult
from keblm_ray.store import Location
from keblm_ray.train.learners import make_learner
from tests.backbones import save_backbone
from tests.ontology import write_ontology

CPU = torch.device("cpu")
GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
PRETENDED = pytest.mark.skipif(
    bool(torch.version.cuda) or sys.platform != "linux" or not shutil.which("g++"),
    reason="needs Linux, g++ and a CPU build of torch",
)
LR = 1e-3
JOINT = object()
RECIPE = """\
backbone: backbone
device: cpu
method: keblm
sources:
  terms: {format: obo, path: terms.obo}
  diseases: {format: hpoa, path: diseases.hpoa}
adapters:
  descriptions: &common
    objective: descriptions
    sources: [terms]
    batch_size: 16
    steps: 60
    lr: 1e-2
    held_out: {share: 0.2}
  relations: {<<: *common, objective: relations, sources: [terms, diseases], negatives: 3}
  synonyms: {<<: *common, objective: synonyms}
consolidate: {batch_size: 16, steps: 60, lr: 3e-3, held_out: {share: 0.2}}
"""
CONTRASTIVE = (
    "method=contrastive",
    "adapters.relations={objective: relations, batch_size: 16, steps: 60, lr: 1e-2}",
    "adapters.relations.held_out.share=0.2",
)
"""Overrides."""
JOINT_RECIPE = (
    RECIPE.partition("adapters:")[0].replace("method: keblm\n", "")
    + "joint: {batch_size: 14, steps: 60, lr: 3e-3, max_length: 48, dropout: 0,"
    + " held_out: {share: 0.2}}"
)


@dataclass(frozen=True)
class Project:
    folder: Path
    run: str = "recipe"
    uri: str | None = None
    """Of the run, in place of a folder."""

    @classmethod
    def create(cls, folder, model_type="bert", **backbone):
        save_backbone(folder / "backbone", model_type, **backbone)
        write_ontology(folder)
        (folder / "recipe.yaml").write_text(RECIPE)
        (folder / "joint.yaml").write_text(JOINT_RECIPE)
        return cls(folder)

    @property
    def out(self):
        return self.uri or self.folder / "runs" / self.run

    def recipe(self, *overrides):
        """The joint one, if the first override is `JOINT`."""
        if overrides[:1] == (JOINT,):
            return open_run(str(self.folder / "joint.yaml"), overrides[1:], str(self.out))[0]
        return open_run(str(self.folder / "recipe.yaml"), overrides, str(self.out))[0]

    def plan(self, *overrides):
        return make_plan(self.recipe(*overrides), RunFolder(Location.of(self.out)))

    def opened(self, *overrides):
        """A plan whose folder is marked as a run's, as a command leaves it."""
        plan = self.plan(*overrides)
        plan.run.open(plan.metadata)
        plan.metadata.write(plan.run.mark)
        return plan

    def prepared(self, *overrides):
        """A plan whose tables and examples are built, in this process."""
        plan = self.plan(*overrides)
        build_here(table_builds(plan.tables).values())
        build_here(plan.example_builds().values())
        return plan

    def stage(self, name, *overrides):
        """A stage that is ready to train. Consolidation gets random adapters to fuse."""
        plan = self.prepared(*overrides)
        if name == "consolidate":
            for seed, adapter in enumerate(plan.adapters):
                if not adapter.is_done:
                    finish_at_random(adapter, seed)
        return next(stage for stage in plan.stages if stage.name == name)

    def finished(self, *overrides):
        """A plan whose stages all have random weights."""
        finish_at_random(self.stage("consolidate", *overrides), 0)
        return self.plan(*overrides)

    def keblm(self, *arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "keblm_ray", *arguments],
            cwd=self.folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())["stages"]


def everywhere(setting):
    """Overrides that give all four stages a setting."""
    adapters = ("descriptions", "relations", "synonyms")
    return [f"consolidate.{setting}", *(f"adapters.{name}.{setting}" for name in adapters)]


def whole_batches(stage, start, stop):
    return [step.split(1)[0] for step in make_steps(stage, start, stop)]


def on_the_librarys_path(stage):
    return replace(stage, backbone=padded(stage.backbone))


def padded(backbone):
    return replace(backbone, architecture=replace(backbone.architecture, layout=None))


def infer(learner, route=None):
    """The learner's forward pass, without dropout or gradients."""
    return torch.no_grad()(lambda batch: learner.fused(batch, route))


def update_of(stage, part):
    """The stage's own optimizer at that step, at a constant rate."""
    return stage.objective.update_at(part.step, 100)._replace(lr=LR)


def scramble(learner, seed=0):
    """Move the weights far from their start, where the fusion's V is I and biases are zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in learner.weights.values():
            weight += 0.1 * torch.randn(weight.shape, generator=generator).to(weight.device)
    return learner


@contextmanager
def full_disk(size):
    """The kernel refuses this process the rest of any file, after `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def finish_at_random(adapter, seed):
    scramble(make_learner(adapter, CPU), seed).save()
    scores = {adapter.objective.metric: 0.0}
    figures = {"started": 0, "finished": 0, "steps": 0, "examples": 0, "tokens": 0}
    figures |= {"tokens_per_second": 0, "data_wait": 0}
    adapter.finish(StageResult(**figures, before=scores, after=scores))
