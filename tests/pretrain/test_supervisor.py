"""The supervisor, with the real loop and DeepSpeed in its own thread in place of a Ray group.

`tests/cluster/test_faults.py` has the same faults on real clusters.
"""

import math
import shutil
import threading
import time
from dataclasses import dataclass, field, replace
from unittest.mock import Mock

import pytest
import torch

from keblm_ray.cluster import capacity as capacity_module
from keblm_ray.cluster import cost
from keblm_ray.cluster.capacity import Capacity, WorkerGroup
from keblm_ray.cluster.cost import Work
from keblm_ray.cluster.group import WorkerLostError, WorkersUnavailableError
from keblm_ray.cluster.nodes import Node
from keblm_ray.data.batches import held_out_batches
from keblm_ray.errors import StageError
from keblm_ray.model.fused import FusedModel
from keblm_ray.pretrain import supervisor
from keblm_ray.pretrain.supervisor import ScheduledStage, stage_statuses
from keblm_ray.runs.stage import Progress, StageResult
from keblm_ray.runs.status import describe_time_left
from keblm_ray.store import Location, lease
from keblm_ray.train.checkpoint import checkpoint_progress
from keblm_ray.train.loop import train
from tests.cluster.machines import until
from tests.cluster.runs import weights_in
from tests.project import CONTRASTIVE, CPU
from tests.train.workers import own_parts, train_to_the_end

pytestmark = pytest.mark.usefixtures("one_worker")
STEPS = 16
LOST = WorkerLostError("a worker or its node died.")


@dataclass
class Machines:
    """Nodes of one GPU each, which the test adds and takes away."""

    gpus: int = 1
    nodes_lost: int = 0
    autoscales: bool = True
    is_private: bool = False
    asked_for: set = field(default_factory=set)
    attempts: list = field(default_factory=list)
    """Each one's first step and workers."""

    def live_nodes(self):
        return [Node(2, 0), *[Node(0, 1)] * self.gpus]

    def free_gpus(self):
        return self.gpus

    def request_workers(self, bundles):
        self.asked_for.add(len(bundles))


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.setattr(supervisor, "SECONDS_BETWEEN_POLLS", 0.02)
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(capacity_module, "SECONDS_FOR_MORE_NODES", 0)
    monkeypatch.setattr("keblm_ray.train.loop.SECONDS_BETWEEN_REPORTS", 0.02)
    return Machines()


@pytest.fixture
def supervise(machines, monkeypatch):
    """Runs jobs to their end. `before_step(name, step)` may raise, as a worker would."""

    def run(jobs, before_step, tick=lambda: None, before_start=lambda name: None):
        def run_group(stage, start, steps, group, is_private, tasks, abort):
            def data():
                for own in own_parts(stage, start, steps):
                    before_step(stage.name, own.step)
                    yield own

            before_start(stage.name)
            machines.attempts.append((start, group.workers))
            train(stage, steps, data(), held_out_batches(stage), CPU)

        monkeypatch.setattr(supervisor, "run_group", run_group)
        largest = Capacity([Node(2, 0), Node(0, 2)], "cuda", 1, autoscales=True)
        supervisor.Supervisor(machines, largest).run_stages(jobs, tick)

    return run


def job_of(project, name="relations", *settings, workers=1):
    settings = ("checkpoint_every=4", "log_every=1", *settings)
    stage = project.stage(name, *(f"adapters.{name}.{each}" for each in settings))
    return ScheduledStage(stage, STEPS, WorkerGroup(workers, {"GPU": 1.0}, 1), "waiting")


def failing_once_at(*steps, error=LOST):
    left = list(steps)

    def before_step(name, step):
        if left and step == left[0]:
            left.pop(0)
            raise error

    return before_step


def assert_as_without_faults(job, folder):
    straight = replace(job.stage, folder=Location.of(folder))
    train_to_the_end(straight, STEPS)
    assert job.state == "done"
    assert torch.equal(weights_in(job.stage.weights), weights_in(straight.weights))


def test_a_stage_restarts_from_each_checkpoint_that_it_reaches(
    project, machines, supervise, tmp_path, caplog
):
    """Three faults are over `max_restarts`, but no two are from the same checkpoint."""
    job = job_of(project, "relations", "max_restarts=1")
    supervise([job], failing_once_at(6, 9, 15))
    assert machines.attempts == [(0, 1), (4, 1), (8, 1), (12, 1)]
    assert job.status().restarts == 3
    assert "relations restarts from step 4, after a worker or its node died." in caplog.messages
    assert_as_without_faults(job, tmp_path / "straight")


def test_a_stage_that_keeps_failing_is_given_up_and_the_other_goes_on(project, supervise):
    def before_step(name, step):
        if (name, step) == ("relations", 6):
            raise RuntimeError("a fault that stays")

    failing, other = job_of(project, "relations", "max_restarts=2"), job_of(project, "synonyms")
    supervise([failing, other], before_step)
    status = failing.status()
    assert (status.state, status.restarts, status.step) == ("failed", 2, 4)
    assert status.last_error == "RuntimeError: a fault that stays"
    assert other.stage.is_done


def test_a_fault_that_no_restart_would_mend_is_not_tried_again(project, machines, supervise):
    supervise([job := job_of(project)], failing_once_at(2, error=StageError("it diverged.")))
    assert (job.state, job.last_error, machines.attempts) == ("failed", "it diverged.", [(0, 1)])


def test_lost_nodes_do_not_count_against_a_stage(project, machines, supervise):
    def before_step(name, step):
        if step == 2 and machines.nodes_lost < 3:
            machines.nodes_lost += 1
            raise LOST

    supervise([job := job_of(project, "relations", "max_restarts=1")], before_step)
    assert (job.state, job.status().restarts) == ("done", 3)


def test_a_group_that_ray_could_not_place_asks_again(project, machines, supervise):
    job = job_of(project, "relations", "max_restarts=0")
    supervise([job], failing_once_at(0, 0, error=WorkersUnavailableError()))
    assert (job.state, job.status().restarts, len(machines.attempts)) == ("done", 0, 3)


@pytest.mark.parametrize(("worth", "workers"), [(0, [1, 2]), (1e6, [1])])
def test_a_stage_takes_a_new_node_if_that_is_worth_a_pause(
    project, machines, supervise, monkeypatch, tmp_path, worth, workers
):
    monkeypatch.setattr(supervisor, "SECONDS_WORTH_A_RESTART", worth)
    job, trained = job_of(project, "relations", "workers=[1, 2]", workers=2), []

    def before_step(name, step):
        trained.append(step)
        if step == 5:
            machines.gpus, deadline = 2, time.monotonic() + (60 if worth == 0 else 0.5)
            while not job.stage.pause_file.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
        if step >= 5 and len(machines.attempts) == 1:
            time.sleep(0.1)  # For the request to reach the loop before its end.

    supervise([job], before_step)
    assert [count for _, count in machines.attempts] == workers
    assert (trained, job.status().restarts) == (list(range(STEPS)), 0)
    assert 1 in machines.asked_for
    assert_as_without_faults(job, tmp_path / "straight")


@pytest.mark.parametrize("signal", [KeyboardInterrupt, SystemExit])
def test_a_signal_stores_a_checkpoint_and_no_step_is_done_twice(
    project, machines, supervise, monkeypatch, tmp_path, signal
):
    """The terminal has gone too, so that printing fails."""
    job, trained = job_of(project, "relations", "checkpoint_every=100"), []

    def before_step(name, step):
        trained.append(step)
        if step >= 5 and len(machines.attempts) == 1:
            until(job.stage.pause_file.exists, 60)
            time.sleep(0.1)  # For the request to reach the loop before its end.

    def tick():
        if 5 in trained and job.progress:
            monkeypatch.setattr(supervisor.log, "warning", Mock(side_effect=signal))
            raise signal

    with pytest.raises(signal):
        supervise([job], before_step, tick)
    assert 5 < checkpoint_progress(job.stage.checkpoint_file).step == len(trained) < STEPS
    supervisor.log.warning.side_effect = None
    supervise([job], before_step)
    assert trained == list(range(STEPS))
    assert_as_without_faults(job, tmp_path / "straight")


def test_ctrl_c_aborts_a_group_that_hangs_and_starts_no_other(
    project, machines, supervise, monkeypatch
):
    is_training, is_aborted, threads = threading.Event(), threading.Event(), []
    monkeypatch.setattr(supervisor.AbortSignal, "set", lambda signal: is_aborted.set())
    monkeypatch.setattr(supervisor, "SECONDS_TO_PAUSE", 0.1)

    def before_step(name, step):
        if step == 5:
            threads.append(threading.current_thread())
            is_training.set()
            assert is_aborted.wait(60)
            raise LOST

    def tick():
        if is_training.is_set():
            raise KeyboardInterrupt

    jobs = [job_of(project, name) for name in ("relations", "synonyms")]  # One has to queue.
    with pytest.raises(KeyboardInterrupt):
        supervise(jobs, before_step, tick)
    assert is_aborted.is_set()
    assert not threads[0].is_alive()
    assert machines.attempts == [(0, 1)]
    assert [job.status().restarts for job in jobs] == [0, 0]
    assert sum(job.stage.checkpoint_file.exists() for job in jobs) == 1


def test_a_driver_that_loses_its_lease_aborts_its_groups_without_a_checkpoint(
    project, supervise, monkeypatch, tmp_path
):
    job, is_aborted = job_of(project, "relations", "checkpoint_every=100"), threading.Event()
    monkeypatch.setattr(supervisor.AbortSignal, "set", lambda signal: is_aborted.set())
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 0.02)

    def before_step(name, step):
        if step == 5:
            until(lambda: shutil.rmtree(tmp_path / "drivers", True) or is_aborted.is_set(), 60)
            raise LOST

    with pytest.raises(StageError, match="taken over"), lease.hold_lease(Location.of(tmp_path)):
        supervise([job], before_step)
    assert is_aborted.is_set()
    assert not job.stage.pause_file.exists()
    assert not job.stage.checkpoint_file.exists()


@pytest.fixture
def small_gpu(monkeypatch):
    """A forward pass in training fails if it has more than `texts` texts."""
    limit, forward = {"texts": math.inf}, FusedModel.forward

    def limited(fused, batch, route=None):
        if torch.is_grad_enabled() and len(batch.lengths) > limit["texts"]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(fused, batch, route)

    monkeypatch.setattr(FusedModel, "forward", limited)
    return limit


@pytest.mark.parametrize(("name", "texts_each"), [("relations", 4), ("synonyms", 2)])
def test_out_of_memory_halves_the_pass_and_learns_the_same(
    project, machines, supervise, small_gpu, tmp_path, caplog, name, texts_each
):
    if name == "synonyms" and torch.__version__ < "2.13":
        pytest.skip("After an error, this torch's checkpoint keeps its hooks. Real workers end.")
    job = job_of(project, name, "max_restarts=0", "dropout=0", "lr=1e-3")
    train_to_the_end(whole := replace(job.stage, folder=Location.of(tmp_path / "whole")), STEPS)

    def before_step(name, step):
        if step == 6:
            small_gpu["texts"] = 5 * texts_each

    supervise([job], before_step)
    assert (job.state, machines.attempts) == ("done", [(0, 1), (4, 1), (4, 1)])
    assert "memory with 8 examples in a pass. It now takes at most 4." in caplog.text
    actual, expected = weights_in(job.stage.weights), weights_in(whole.weights)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_a_gpu_that_holds_no_example_is_named(project, machines, supervise, small_gpu):
    small_gpu["texts"] = 0
    supervise([job := job_of(project, "relations", "micro_batch_size=2")], failing_once_at())
    assert (job.state, len(machines.attempts)) == ("failed", 2)
    assert job.last_error.startswith("its GPU has too little memory for one example")


@pytest.mark.parametrize(
    ("setting", "tokens", "workers"),
    [("workers=null", 1, [1, 2]), ("workers=1", 1, [1]), ("workers=null", 8000, [1])],
)
def test_the_last_adapter_takes_the_gpu_of_one_that_has_finished(
    project, machines, supervise, monkeypatch, setting, tokens, workers
):
    monkeypatch.setattr(cost, "TOKENS_WORTH_A_GPU", tokens)
    monkeypatch.setattr(supervisor, "SECONDS_WORTH_A_RESTART", 0)
    machines.gpus, job = 2, job_of(project, "relations", setting)
    other, has_stayed = job_of(project, "synonyms"), []

    def before_step(name, step):
        if step == 5:
            time.sleep(0.3)
            has_stayed.append(not job.stage.pause_file.exists())
            other.stage.finish(StageResult.of(Progress(started=0, seconds=1), {}, {}))
            other_may_end.set()
            deadline = time.monotonic() + (60 if len(workers) > 1 else 0.5)
            while not job.stage.pause_file.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
        if step >= 5:
            time.sleep(0.05)  # For the request to reach the loop before its end.

    def before_start(name):
        if name == "synonyms":  # It only holds its GPU: two stages cannot train in one process.
            assert other_may_end.wait(60)
            raise WorkersUnavailableError

    other_may_end = threading.Event()
    supervise([job, other], before_step, before_start=before_start)
    assert has_stayed == [True]
    assert [count for _, count in machines.attempts] == workers
    assert (job.state, job.status().restarts) == ("done", 0)


def test_out_of_memory_in_a_replay_step_halves_the_replays_pairs(
    project, machines, supervise, small_gpu, caplog
):
    settings = "consolidate.replay=0.5", "consolidate.replay_batch_size=64"
    stage = project.stage("consolidate", *CONTRASTIVE, *settings)
    small_gpu["texts"] = 2 * 32
    supervise(
        [job := ScheduledStage(stage, 4, WorkerGroup(1, {"GPU": 1.0}, 1), "waiting")],
        failing_once_at(),
    )
    assert (job.state, len(machines.attempts)) == ("done", 2)
    assert "with 64 examples in a pass. It now takes at most 32." in caplog.text


@pytest.mark.parametrize(
    ("seconds", "waited", "warnings"), [(100, 34, 1), (100, 9, 0), (3, 1, 0), (0, 0, 0)]
)
def test_a_stage_that_waits_long_for_data_says_so_once(project, caplog, seconds, waited, warnings):
    stage = project.plan("adapters.synonyms.data_tasks=3").adapters[2]
    Progress(started=0, seconds=seconds, seconds_waited=waited).write(stage.progress_file)
    job = ScheduledStage(stage, 60, WorkerGroup(2, {"CPU": 1}, 1), "starting")
    caplog.clear()
    job.refresh()
    job.refresh()
    assert len(caplog.messages) == warnings
    for message in caplog.messages:
        assert "34% of the time. Raise adapters.synonyms.data_tasks from 3" in message


@pytest.mark.parametrize(("gpus", "expected"), [(3, "0:02:20"), (2, "0:02:40")])
def test_the_time_left_counts_the_stages_that_have_not_begun(project, gpus, expected):
    """The first does 1,000 FLOP a second on each GPU. The second needs 20 s, and the last 50."""
    done, running, queued, last = project.plan().stages

    def job(stage, workers, state, flop):
        return ScheduledStage(
            stage, 100, WorkerGroup(workers, {"GPU": 1.0}, 1), state, flop and Work(0, flop)
        )

    jobs = [job(done, 1, "reused", None), job(running, 2, "starting", 200_000)]
    jobs += [job(queued, 1, "queued", 20_000), job(last, 2, "waiting", 100_000)]
    capacity = Capacity([Node(8, gpus)], "cuda", 1)
    assert describe_time_left(stage_statuses(jobs, capacity)) == ""
    jobs[1].progress = Progress(started=0, step=10, seconds=10)
    assert (
        describe_time_left(stage_statuses(jobs, capacity))
        == f"All training ends in about {expected}."
    )


@pytest.mark.parametrize(("is_private", "expected"), [(True, 2), (False, 1)])
def test_the_last_stage_gets_the_cores_that_others_have_left(
    project, machines, monkeypatch, is_private, expected
):
    monkeypatch.setattr(supervisor, "usable_cores", lambda: 2)
    monkeypatch.setattr(supervisor, "SECONDS_WORTH_MORE_THREADS", 0)
    monkeypatch.setattr(torch, "set_num_threads", asked := Mock())
    machines.is_private, group = is_private, WorkerGroup(1, {"CPU": 0.25}, threads=1)
    last, other = (replace(job_of(project, n), group=group) for n in ("relations", "synonyms"))
    watcher = supervisor.Supervisor(machines, Capacity([Node(2, 0)], "cpu", 0.25))
    last.state, other.state = "starting", "starting"

    def data():
        for own in own_parts(last.stage, 0, STEPS):
            if own.step in (4, 8):
                until(lambda: last.stage.progress_file.exists())
                other.state = "done" if own.step == 8 else "starting"
                watcher._poll([last, other])
                assert not asked.called
                time.sleep(0.3)
            yield own

    train(last.stage, STEPS, data(), held_out_batches(last.stage), CPU)
    assert last.group.threads == expected
    assert {call.args for call in asked.call_args_list} == ({(2,)} if is_private else set())
    assert not last.stage.threads_file.exists()
