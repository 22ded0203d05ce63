import gc
import threading
import time
import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from keblm_ray.data.batches import held_out_batches
from keblm_ray.errors import GpuMemoryError, InputError, StageError
from keblm_ray.model import layer
from keblm_ray.model.fused import FusedModel
from keblm_ray.runs.stage import Progress, Timing
from keblm_ray.store import Location
from keblm_ray.train import checkpoint, loop
from keblm_ray.train.checkpoint import Checkpoint, checkpoint_progress
from keblm_ray.train.divergence import divergence
from keblm_ray.train.engine import Engine
from keblm_ray.train.learners import make_learner
from keblm_ray.train.loop import Meter, ScoringSchedule, train
from tests.project import CPU, JOINT, Project, full_disk, whole_batches
from tests.train.workers import (
    DIVERGING,
    diverging,
    interrupt,
    own_parts,
    resumable,
    train_to_the_end,
)

pytestmark = pytest.mark.usefixtures("one_worker")


def finish(stage, steps):
    train_to_the_end(stage, steps)
    [weights] = [name for name in stage.weights.files() if name.endswith(".safetensors")]
    return load_file((stage.weights / weights).path) | load_file(stage.head_file.path)


def elsewhere(stage, folder):
    return replace(stage, folder=Location.of(folder))


@pytest.mark.parametrize("was_faster", [False, True])
def test_a_resumed_stage_keeps_its_choice_of_8_bits(
    shared_project, tmp_path, monkeypatch, was_faster
):
    def machine(is_faster):
        def pays(device, dtype, width, is_timed):
            return is_faster or not is_timed

        monkeypatch.setattr("keblm_ray.model.fused.int8_pays", pays)

    stage = shared_project().stage("consolidate").with_settings(int8=True, checkpoint_every=2)
    straight, stopped = elsewhere(stage, tmp_path / "a"), elsewhere(stage, tmp_path / "b")
    machine(was_faster)
    expected = finish(straight, 5)
    interrupt(stopped, 5, at=3)
    assert checkpoint_progress(stopped.checkpoint_file).is_int8 is was_faster
    machine(not was_faster)
    torch.testing.assert_close(finish(stopped, 5), expected, rtol=0, atol=0)


@pytest.mark.parametrize("zero", [0, 1, 2])
def test_resuming_is_bit_exact_with_dropout_and_accumulation(shared_project, tmp_path, zero):
    settings = f"zero={zero}", "checkpoint_every=4", "micro_batch_size=8", "dropout=0.1"
    stage = shared_project().stage("consolidate", *(f"consolidate.{each}" for each in settings))
    straight, stopped = elsewhere(stage, tmp_path / "a"), elsewhere(stage, tmp_path / "b")
    interrupt(stopped, 20, at=11)
    assert not stopped.is_done
    progress = checkpoint_progress(stopped.checkpoint_file)
    assert progress.step == 8

    torch.testing.assert_close(finish(stopped, 20), finish(straight, 20), rtol=0, atol=0)
    times = {"started", "finished", "tokens_per_second", "data_wait"}
    assert stopped.result().model_dump(exclude=times) == straight.result().model_dump(exclude=times)
    assert stopped.result().started == progress.started
    assert stopped.result().examples == 20 * 16
    assert stopped.result().tokens == sum(len(p.batch.ids) for p in whole_batches(stage, 0, 20))
    assert not stopped.checkpoint_file.exists()


@pytest.mark.parametrize(("zero", "at"), [(0, 4), (2, 4), (2, 8), (1, 12), (2, 12)])
def test_resuming_is_bit_exact_around_the_switch_to_adam(shared_project, tmp_path, zero, at):
    settings = f"zero={zero}", "checkpoint_every=4", "sgd_steps=8", "dropout=0.1"
    stage = shared_project("albert").stage("joint", JOINT, *(f"joint.{each}" for each in settings))
    straight, stopped = elsewhere(stage, tmp_path / "a"), elsewhere(stage, tmp_path / "b")
    interrupt(stopped, 16, at + 1)
    assert checkpoint_progress(stopped.checkpoint_file).step == at
    torch.testing.assert_close(finish(stopped, 16), finish(straight, 16), rtol=0, atol=0)
    assert stopped.result().before == straight.result().before != straight.result().after


@pytest.mark.slow
@pytest.mark.parametrize("zero", [0, 1, 2])
def test_one_worker_resumes_what_two_began(two_workers, tmp_path, zero):
    stage = resumable(two_workers, zero)
    assert checkpoint_progress(stage.checkpoint_file).step == 6
    resumed, straight = finish(stage, 10), finish(elsewhere(stage, tmp_path), 10)
    for name in straight:
        if not name.endswith("key.bias"):  # Without dropout, its gradient is rounding errors.
            torch.testing.assert_close(resumed[name], straight[name], rtol=0, atol=5e-5)


def test_a_loss_that_is_not_finite_stops_the_stage_and_is_never_stored(project):
    settings = "lr=1e30", "warmup=0", "checkpoint_every=2"
    stage = project.stage("relations", *(f"adapters.relations.{each}" for each in settings))
    with pytest.raises(StageError, match=r"at step 2. Set adapters.relations.lr well below 1e.30"):
        finish(stage, 50)
    assert not stage.checkpoint_file.exists()

    with pytest.raises(StageError, match="outputs on held-out data are not finite"):
        finish(stage, 1)
    assert not stage.is_done


@pytest.mark.parametrize("steps", [3, 50])
def test_an_update_that_overflows_is_neither_a_checkpoint_nor_a_result(project, monkeypatch, steps):
    """The gradient of step 3 is finite, so no loss tells before the weights would be stored."""
    stage, step = project.stage("relations", "adapters.relations.checkpoint_every=1"), Engine.step

    def overflowing(engine, part, update):
        return step(engine, part, update._replace(lr=1e39) if part.step == 2 else update)

    monkeypatch.setattr(Engine, "step", overflowing)
    with pytest.raises(StageError, match=r"not finite (after step 3|at step 4)"):
        finish(stage, steps)
    assert not stage.is_done
    assert not stage.weights.exists()
    stored = Checkpoint.find(stage.checkpoint_file, Progress)
    assert stored.progress.step == 2
    assert all(tensor.isfinite().all() for tensor in stored.tensors.values())


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "broken"), DIVERGING)
def test_one_workers_nan_stops_all_and_spares_the_checkpoint(two_workers, zero, broken):
    stage = diverging(two_workers, zero, broken)
    advice = "Set adapters.relations.lr well below 0.01."
    for rank in (0, 1):
        message = (stage.folder / f"error-{rank}").read_bytes().decode()
        assert message == f"the loss or its gradient is not finite at step 5. {advice}"
    stored = Checkpoint.find(stage.checkpoint_file, Progress)
    assert (stored.progress.step, stage.is_done) == (3, False)
    assert all(tensor.isfinite().all() for tensor in stored.tensors.values())


@pytest.mark.parametrize(
    ("setting", "has_trained", "advice"),
    [
        ("precision=fp16", False, "Set consolidate.precision to fp32."),
        ("clip=0", True, "Set consolidate.clip to 1, or consolidate.lr well below 0.003."),
        ("clip=0", False, "the backbone may be damaged. Try another."),
    ],
)
def test_the_advice_names_only_keys_that_can_help(shared_project, setting, has_trained, advice):
    stage = shared_project().plan(f"consolidate.{setting}").final
    assert str(divergence("it failed", stage, CPU, has_trained)).endswith(advice)


@pytest.mark.parametrize(
    ("model_type", "name"), [("albert", "joint"), ("deberta-v2", "consolidate")]
)
def test_scoring_on_the_way_changes_nothing(shared_project, tmp_path, model_type, name):
    settings = [*[JOINT] * (name == "joint"), f"{name}.dropout=0.1", f"{name}.log_every=2"]
    never, often = (
        elsewhere(shared_project(model_type).stage(name, *settings, every), tmp_path / every)
        for every in (f"{name}.score_every=99", f"{name}.score_every=2")
    )
    torch.testing.assert_close(finish(often, 6), finish(never, 6), rtol=0, atol=0)
    scored = EventAccumulator(often.folder.path).Reload().Scalars("held_out/document_loss")
    assert sorted(point.step for point in scored) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("tokens_each", "device", "workers", "expected"),
    [
        (1000, "cpu", 1, range(10, 100, 10)),
        (2, "cpu", 1, [40, 80]),
        (0, "cpu", 1, []),
        (24, "cuda", 1, [40, 80]),
        (96, "cuda", 8, [80]),
    ],
)
def test_by_default_scoring_costs_little(tokens_each, device, workers, expected):
    schedule = ScoringSchedule(100, Progress(started=0), workers, tokens=16)
    reports = (
        Progress(started=0, step=n, tokens=n * tokens_each, device=device) for n in range(5, 101, 5)
    )
    assert [each.step for each in reports if schedule.take(each)] == list(expected)


def test_the_meter_tells_waiting_from_working(shared_project, monkeypatch):
    stage, clock = shared_project().stage("synonyms"), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def data():
        for parts in own_parts(stage, 0, 4):
            clock[0] += 1
            yield parts

    earlier = Progress(started=0, seconds=24, seconds_waited=4)
    meter = Meter(earlier, stage)
    for parts in meter.timing(data()):
        clock[0] += 3
        meter.add(parts, torch.ones(()))
    progress = meter.read()
    assert (progress.seconds, progress.seconds_waited, progress.data_wait) == (40, 8, 0.2)
    tokens = sum(len(part.batch.ids) for part in whole_batches(stage, 0, 4))
    assert progress.tokens_per_second == tokens / 16


def test_checkpoints_also_come_by_time(project):
    stage = project.stage("relations", "adapters.relations.checkpoint_minutes=1e-9")
    interrupt(stage, 50, at=25)
    assert checkpoint_progress(stage.checkpoint_file).step == 20


def test_a_stage_that_is_asked_to_pause_loses_no_step(project):
    stage = project.stage("relations")
    stage.pause_file.write_bytes(b"")
    train(stage, 50, data := own_parts(stage, 0, 50), held_out_batches(stage), CPU)
    assert checkpoint_progress(stage.checkpoint_file).step == next(data).step < 10
    assert not stage.is_done


def test_slow_steps_pause_between_two_readings(project, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_TO_NOTICE_A_PAUSE", 0)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_REPORTS", 0.02)
    stage = project.stage("relations")

    def data():
        for part in own_parts(stage, 0, 50):
            if part.step == 12:
                stage.pause_file.write_bytes(b"")
                time.sleep(0.5)
            yield part

    train(stage, 50, data(), held_out_batches(stage), CPU)
    assert 13 <= checkpoint_progress(stage.checkpoint_file).step < 20


def test_a_kill_during_the_final_scores_loses_one_step(project, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_WORTH_A_CHECKPOINT", 0)
    monkeypatch.setattr(loop.Trainer, "_finish", Mock(side_effect=InterruptedError))
    stage = project.stage("relations")
    with pytest.raises(InterruptedError):
        finish(stage, 15)
    assert checkpoint_progress(stage.checkpoint_file).step == 14


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(project, monkeypatch):
    monkeypatch.setenv("KEBLM_STORE_SECONDS", "0.1")
    stage = project.stage("relations", "adapters.relations.checkpoint_every=4")
    interrupt(stage, 20, at=5)
    stored = stage.checkpoint_file.read_bytes()
    with full_disk(len(stored) // 2), pytest.raises(StageError, match=r"safetensors could not be"):
        finish(stage, 20)
    assert (stage.checkpoint_file.read_bytes(), stage.folder.drafts()) == (stored, [])
    finish(stage, 20)
    assert stage.result().examples == 20 * 16


def test_tensorboard_shows_each_step_once_after_a_restart(project):
    settings = "checkpoint_every=4", "log_every=1"
    stage = project.stage("relations", *(f"adapters.relations.{each}" for each in settings))
    interrupt(stage, 12, at=7)
    finish(stage, 12)
    curves = EventAccumulator(stage.folder.path).Reload()
    rates = {point.step - 1: point.value for point in curves.Scalars("train/lr")}
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 13))
    assert rates == pytest.approx({n: stage.objective.lr_at(n, 12) for n in range(12)})
    scores = [each["relation_mrr"] for each in (stage.result().before, stage.result().after)]
    assert [p.value for p in curves.Scalars("held_out/relation_mrr")] == pytest.approx(scores)


def test_a_damaged_checkpoint_is_named_and_kept(project):
    stage = project.stage("relations")
    stage.checkpoint_file.write_bytes(b"not a checkpoint")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is missing or damaged"):
        checkpoint_progress(stage.checkpoint_file)
    assert stage.checkpoint_file.exists()


def test_each_adapter_is_scored_through_the_fusion_with_its_own_head(tmp_path):
    """The fusion of one adapter starts as that adapter, so the two must score alike."""
    project = Project.create(tmp_path, head=False)
    recipe = "adapters={d: {objective: descriptions, lr: 1e-2}}", "consolidate.lr=1e-9"
    finish(adapter := project.stage("d", *recipe), 30)
    finish(fused := project.stage("consolidate", *recipe), 1)

    alone = adapter.result()
    assert alone.after["description_loss"] < alone.before["description_loss"] - 0.3
    assert fused.result().before["description_loss"] == alone.before["description_loss"]
    after = fused.result().after["description_loss"]
    assert after == pytest.approx(alone.after["description_loss"], abs=1e-3)


def test_resuming_in_fp16_is_bit_exact_after_skipped_steps(shared_project, tmp_path, monkeypatch):
    monkeypatch.setattr("keblm_ray.train.engine.INITIAL_SCALE", 2.0**24)
    monkeypatch.setattr("keblm_ray.train.engine.GROWTH_INTERVAL", 3)
    settings = "precision=fp16", "checkpoint_every=12"
    stage = shared_project().stage("consolidate", *(f"consolidate.{each}" for each in settings))
    straight, stopped = elsewhere(stage, tmp_path / "a"), elsewhere(stage, tmp_path / "b")
    interrupt(stopped, 20, at=13)
    scale, _, skipped = load_file(stopped.checkpoint_file.path)["loss_scale"].tolist()
    assert 0 < skipped < 12
    assert scale > 2 ** (24 - skipped)
    torch.testing.assert_close(finish(stopped, 20), finish(straight, 20), rtol=0, atol=0)


def test_training_goes_on_while_a_checkpoint_is_stored(project, monkeypatch, tmp_path):
    """It still holds the weights of its own step."""
    stage = project.stage("relations", "adapters.relations.checkpoint_every=4")
    interrupt(plain := elsewhere(stage, tmp_path / "plain"), 20, at=5)
    has_gone_on, checksum = threading.Event(), checkpoint._checksum

    def slowly(tensors):
        assert has_gone_on.wait(60)
        return checksum(tensors)

    def data():
        yield from own_parts(stage, 0, 7)
        has_gone_on.set()
        raise InterruptedError

    monkeypatch.setattr(checkpoint, "_checksum", slowly)
    with pytest.raises(InterruptedError):
        train(stage, 20, data(), held_out_batches(stage), CPU)
    stored, expected = (load_file(each.checkpoint_file.path) for each in (stage, plain))
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)


def test_a_compiler_that_fails_is_named_and_done_without(project, monkeypatch, tmp_path):
    def no_compiler(graph, inputs):
        raise FileNotFoundError("no C compiler")

    monkeypatch.setattr(layer, "compiled", partial(torch.compile, backend=no_compiler))
    stage = project.stage("relations")
    actual = finish(stage.with_settings(compile=True), 4)
    torch.testing.assert_close(actual, finish(elsewhere(stage, tmp_path / "a"), 4), rtol=0, atol=0)
    [note] = Progress.read(stage.progress_file).notes
    assert note.startswith("runs without torch.compile, which failed")
    assert "no C compiler" in note


@pytest.mark.parametrize("failing", [4, 8])
def test_one_checkpoint_that_fails_costs_nothing(project, monkeypatch, failing):
    """The next is stored, or else the weights."""
    stage = project.stage("relations", "adapters.relations.checkpoint_every=4")
    write, stored = checkpoint.Checkpoint.write, []

    def failing_once(self, file):
        if self.progress.step == failing:
            raise StageError("the store is down.")
        write(self, file)
        stored.append(self.progress.step)

    monkeypatch.setattr(checkpoint.Checkpoint, "write", failing_once)
    finish(stage, 10)
    assert stored == [12 - failing]


def test_data_that_starts_before_the_checkpoint_is_refused(project):
    stage = project.stage("relations", "adapters.relations.checkpoint_every=4")
    interrupt(stage, 20, at=5)
    with pytest.raises(RuntimeError, match="of step 4, the data of 0"):
        train(stage, 20, own_parts(stage, 0, 20), held_out_batches(stage), CPU)


@pytest.mark.parametrize(("limit", "steps"), [(8, 6), (999, 12)])
def test_a_check_stops_at_its_limit_and_times_only_warm_steps(project, monkeypatch, limit, steps):
    """The first step takes 100 seconds, and each later one 3."""
    stage = replace(project.stage("relations").with_settings(log_every=2), is_check=True)
    clock, start = [0.0], flat_weights(make_learner(stage, CPU))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(loop, "CHECK_SECONDS", limit)
    learners, step = [], Engine.step

    def slow_step(engine, part, update):
        clock[0] += 3 if part.step else 100
        learners.append(engine.learner)
        return step(engine, part, update)

    monkeypatch.setattr(Engine, "step", slow_step)
    train(stage, 12, own_parts(stage, 0, 12), {}, CPU)
    tokens = sum(len(part.batch.ids) for part in whole_batches(stage, 2, steps))
    assert Timing.read(stage.timing_file).tokens_per_second == tokens / (3 * (steps - 2))
    assert (len(learners), stage.result().steps) == (steps, steps)
    assert torch.equal(flat_weights(learners[0]), start)


def flat_weights(learner):
    return torch.cat([weight.detach().flatten() for weight in learner.weights.values()])


def out_of_memory(*arguments, **options):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("where", "purpose"),
    [
        ("keblm_ray.train.loop.make_learner", "the model and its optimizer"),
        ("deepspeed.initialize", "the model and its optimizer"),
        ("deepspeed.utils.safe_get_full_optimizer_state", "a checkpoint"),
        ("keblm_ray.train.learners.Learner.before", "its final scores"),
    ],
)
def test_out_of_memory_outside_a_step_ends_the_stage(project, monkeypatch, where, purpose):
    """The supervisor restarts a stage after any error but a plain `StageError`."""
    monkeypatch.setattr(where, out_of_memory)
    with pytest.raises(StageError, match=f"too little memory for {purpose}. End what") as raised:
        finish(project.stage("relations", "adapters.relations.checkpoint_every=4"), 6)
    assert not isinstance(raised.value, GpuMemoryError)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.distributed.DistBackendError("Cuda failure 2 'out of memory'"), StageError),
        (torch.AcceleratorError("CUDA error: out of memory"), StageError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it"), StageError),
        (torch.distributed.DistBackendError("a peer has gone"), torch.distributed.DistBackendError),
    ],
)
@pytest.mark.parametrize("where", ["deepspeed.initialize", "keblm_ray.train.loop.Meter.read"])
def test_torchs_libraries_may_run_out_of_memory_too(project, monkeypatch, where, error, expected):
    monkeypatch.setattr(where, Mock(side_effect=error))
    with pytest.raises(expected):
        finish(project.stage("relations"), 1)


def test_scores_that_do_not_fit_beside_the_optimizer_wait_until_it_is_freed(
    project, monkeypatch, tmp_path
):
    settings = "score_every=2", "log_every=2", "dropout=0.1"
    stage = project.stage("relations", *(f"adapters.relations.{key}" for key in settings))
    expected = finish(roomy := elsewhere(stage, tmp_path / "roomy"), 6)
    moments, step, forward = [], Engine.step, FusedModel.forward

    def noted_step(engine, part, update):
        loss = step(engine, part, update)
        states = filter(None, engine.optimizer.state.values())
        moments.extend(weakref.ref(state["exp_avg"]) for state in states)
        return loss

    def crowded(fused, batch, route=None):
        if not fused.training and any(moment() is not None for moment in moments):
            gc.collect()
            if any(moment() is not None for moment in moments):
                out_of_memory()
        return forward(fused, batch, route)

    monkeypatch.setattr(Engine, "step", noted_step)
    monkeypatch.setattr(FusedModel, "forward", crowded)
    torch.testing.assert_close(finish(stage, 6), expected, rtol=0, atol=0)
    assert stage.result().after == roomy.result().after
    [note] = Progress.read(stage.progress_file).notes
    assert note.startswith("leaves out scores on the way")
