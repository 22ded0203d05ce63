"""Run as `python -m tests.train.workers PROJECT RANK WORKERS`: real DeepSpeed, without Ray."""

import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from keblm_ray.data.batches import held_out_batches, make_steps
from keblm_ray.errors import StageError
from keblm_ray.model.weights import copy_weights
from keblm_ray.runs.recipe import key_of
from keblm_ray.store import Location
from keblm_ray.train.checkpoint import checkpoint_progress
from keblm_ray.train.engine import Engine
from keblm_ray.train.learners import Learner, make_learner
from keblm_ray.train.loop import train
from tests.project import CONTRASTIVE, CPU, JOINT, Project, everywhere, scramble, update_of

STEPS = 4
APART = "micro_batch_size=2"
"""The cases with this setting run as if each worker had its own node."""
# Each is a stage, its ZeRO stage, and further settings.
CASES = [
    *itertools.product(
        ["descriptions", "relations", "consolidate"], [0, 1, 2], ["micro_batch_size=3"]
    ),
    *itertools.product(["synonyms", "descriptions"], [0, 1, 2], ["clip=0"]),
    *itertools.product(["consolidate"], [0, 1, 2], ["precision=bf16"]),
    *itertools.product(["joint"], [0, 1, 2], ["micro_batch_size=1"]),
    *itertools.product(["joint"], [0, 1, 2], ["sgd_steps=2"]),
    ("contrastive descriptions", 0, "micro_batch_size=3"),
    ("contrastive synonyms", 2, "clip=0"),
    ("contrastive consolidate", 1, "micro_batch_size=3"),
    ("synonyms", 1, "clip=0.01"),
    ("narrow synonyms", 1, "clip=0"),
    ("synonyms", 2, "micro_batch_size=3"),
    *itertools.product(["consolidate"], [0, 1, 2], ["precision=fp16"]),
    ("consolidate", 2, "clip=0.5"),
    ("descriptions", 2, "weight_decay=0.1"),
    *itertools.product(["descriptions", "consolidate", "joint"], [1, 2], [APART]),
]
DIVERGING = [(1, "loss"), *itertools.product([0, 1, 2], ["gradient"])]


def stage_of(project, case):
    name, zero, setting = case
    if name == "joint":
        return project.stage(name, JOINT, f"joint.zero={zero}", f"joint.{setting}")
    if name.startswith("contrastive"):  # In a run of its own, with its own adapters to fuse.
        name, key = name.split()[1], key_of(name.split()[1])
        own = f"{key}.zero={zero}", f"{key}.{setting}", "consolidate.replay=0.7"
        return Project(project.folder, "contrastive").stage(name, *CONTRASTIVE, *own)
    if name.startswith("narrow"):  # ZeRO pads between its weights.
        own = *everywhere("dropout=0"), *everywhere(f"zero={zero}"), *everywhere(setting)
        return project.stage(name.split()[1], "reduction_factor=16", *own)
    key = name if name == "consolidate" else f"adapters.{name}"
    return project.stage(name, *everywhere("dropout=0"), f"{key}.zero={zero}", f"{key}.{setting}")


def own_parts(stage, start, stop):
    rank, workers = dist.get_rank(), dist.get_world_size()
    for step in make_steps(stage, start, stop):
        yield step.split(workers)[rank]


def train_to_the_end(stage, steps):
    data = own_parts(stage, checkpoint_progress(stage.checkpoint_file).step, steps)
    train(stage, steps, data, held_out_batches(stage), CPU)


def interrupt(stage, steps, at):
    def data():
        yield from own_parts(stage, 0, at)
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train(stage, steps, data(), held_out_batches(stage), CPU)


@contextmanager
def joined(store, rank, workers):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(workers)}
    with patch.dict(os.environ, place, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=workers)
        yield


@contextmanager
def noting_exchanges(engine):
    """The order of the gradients' exchanges, and of the first weight's own gradients."""
    events = []

    def noted(collective):
        def call(tensor, *arguments, **options):
            events.extend(["exchange"] if tensor.numel() > 1 else [])
            return collective(tensor, *arguments, **options)

        return call

    next(iter(engine.weights.values())).register_hook(lambda _: events.append("first layer"))
    with patch.multiple(dist, all_reduce=noted(dist.all_reduce), reduce=noted(dist.reduce)):
        yield events


def step_all_cases(project):
    results = {}
    for case in CASES:
        stage = stage_of(project, case)
        with patch.dict(os.environ, {"LOCAL_WORLD_SIZE": "1"} if case[2] == APART else {}):
            engine = Engine(scramble(make_learner(stage, CPU)))
        steps = own_parts(stage, 0, STEPS)
        with noting_exchanges(engine) as events:
            losses = torch.stack([engine.step(parts, update_of(stage, parts)) for parts in steps])
        dist.all_reduce(losses)
        results[case] = {
            "losses": losses,
            "events": events,
            **copy_weights(dict(engine.state())),
        }
    torch.save(results, project.folder / f"stepped-{dist.get_rank()}.pt")


def interrupt_all_zero_stages(project):
    """Leaves a checkpoint of step 6 for each ZeRO stage, and loses step 7."""

    for zero in range(3):
        interrupt(resumable(project, zero), 10, at=7)
        dist.barrier()


def resumable(project, zero):
    settings = (
        f"zero={zero}",
        "dropout=0",
        "checkpoint_every=3",
        "score_every=3",
        f"warmup=0.{1 + zero}",
    )
    return project.stage("consolidate", *(f"consolidate.{each}" for each in settings))


def diverging(project, zero, broken):
    settings = f"adapters.relations.zero={zero}", "adapters.relations.checkpoint_every=3"
    folder = Location.of(project.folder / f"diverging-{zero}-{broken}")
    return replace(project.stage("relations", *settings), folder=folder)


def diverge_on_one_worker(project):
    """In step 5, the second worker alone gets a loss of NaN, or an infinite gradient."""
    sound_loss = Learner.loss

    def loss(learner, micro):
        value = sound_loss(learner, micro)
        if (micro.step, dist.get_rank()) != (4, 1):
            return value
        if broken == "loss":
            return value * torch.nan
        value.register_hook(lambda gradient: gradient * torch.inf)
        return value

    for zero, broken in DIVERGING:
        stage = diverging(project, zero, broken)
        with patch.object(Learner, "loss", loss), pytest.raises(StageError) as failure:
            train_to_the_end(stage, 10)
        (stage.folder / f"error-{dist.get_rank()}").write_bytes(str(failure.value).encode())
        dist.barrier()


def start(project, workers):
    command = [sys.executable, "-m", "tests.train.workers", str(project.folder)]
    root = Path(__file__).parents[2]
    started = [subprocess.Popen([*command, str(r), str(workers)], cwd=root) for r in range(workers)]
    try:
        assert [process.wait(timeout=400) for process in started] == [0] * workers
    finally:
        for process in started:
            process.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    project = Project(Path(sys.argv[1]))
    with joined(project.folder / "rendezvous", int(sys.argv[2]), int(sys.argv[3])):
        step_all_cases(project)
        interrupt_all_zero_stages(project)
        diverge_on_one_worker(project)
    dist.destroy_process_group()
