import gc
import os
import sys
from contextlib import nullcontext

# Tests make their own backbones and a Ray of their own. Only those marked `cuda` use a GPU.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
import torch

from keblm_ray.cli import main
from tests.project import Project
from tests.web import serving

torch.set_num_threads(1)  # The models are so small that more threads only wait for each other.


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KEBLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def web():
    with serving() as server:
        yield server


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def without_collection():
    """At the limit of recursion, the finalizers of other tests' garbage would fail."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def project(tmp_path):
    return Project.create(tmp_path)


@pytest.fixture
def keblm(project, monkeypatch, capfd):
    """Runs the command in this process, where starting Ray is a failure."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    # It would import torch and DeepSpeed for each command, for workers that never come.
    monkeypatch.setattr("keblm_ray.cluster.forking.fork_server", nullcontext)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["keblm", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capfd.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def without_ray(monkeypatch):
    """Has the pipeline prepare data in this process, and train each stage here for two steps.

    It gives a list that gains the name of each stage that trains.
    """
    from keblm_ray.pretrain import pipeline
    from tests.train.workers import train_to_the_end

    trained = []

    def train(plan, *_):
        plan.run.write_recipe(plan.recipe)
        for stage in plan.stages:
            if not stage.is_done:
                trained.append(stage.name)
                train_to_the_end(stage, 2)

    monkeypatch.setattr(pipeline, "_connected", lambda *_: nullcontext())
    monkeypatch.setattr(pipeline, "run_parallel", lambda jobs: [job() for job in jobs])
    monkeypatch.setattr(pipeline, "_capacity", lambda *_: None)
    monkeypatch.setattr(pipeline, "check_fit", lambda *_: None)
    monkeypatch.setattr(pipeline, "_train", train)
    return trained


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory):
    """Gives one project for each architecture, for tests that change none of its files."""
    projects = {}

    def get(model_type="bert"):
        if model_type not in projects:
            projects[model_type] = Project.create(tmp_path_factory.mktemp(model_type), model_type)
        return projects[model_type]

    return get


@pytest.fixture(scope="session")
def one_worker(tmp_path_factory):
    """Makes this process a group of one. It lasts, because DeepSpeed remembers its groups."""
    from tests.train.workers import joined

    with joined(tmp_path_factory.mktemp("group") / "rendezvous", 0, 1):
        yield


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    from tests.cluster.machines import Store

    store = Store(tmp_path_factory.mktemp("store"))
    with pytest.MonkeyPatch.context() as patch:  # `patch.dict` would also undo `one_worker`'s.
        for name, value in store.environment.items():
            patch.setenv(name, value)
        yield store
    store.process.kill()
    store.process.wait()
