"""Tries a run without training it, for `keblm plan` and `keblm check`.

Each of the three ways gives a `StageEstimate` for every stage that has steps left: `project` from a
card's rates, `time_locally` from a few passes in this process, and `check` from the real workers.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import psutil
import torch

from keblm_ray.cluster.capacity import Capacity, WorkerGroup
from keblm_ray.cluster.cost import (
    TOKENS_WORTH_A_GPU,
    Hardware,
    StageEstimate,
    StepCost,
    bytes_per_token,
    recompute_factor,
    run_seconds,
    sampled_steps,
    training_work,
)
from keblm_ray.cluster.nodes import Cluster, check_each_node, launch_node_types
from keblm_ray.data.batches import held_out_batches, make_steps
from keblm_ray.errors import InputError, StageError, on_out_of_memory, without_secrets
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.batch import MicroBatch
from keblm_ray.model.device import SHARE_OF_MEMORY, choose_device
from keblm_ray.pretrain import pipeline
from keblm_ray.pretrain.plan import Plan
from keblm_ray.pretrain.publish import require_weights
from keblm_ray.pretrain.sample_plan import SamplePlan
from keblm_ray.pretrain.supervisor import (
    ScheduledStage,
    Supervisor,
    describe_failures,
    relocate_stages,
)
from keblm_ray.runs.stage import Stage, Timing
from keblm_ray.runs.status import Watcher
from keblm_ray.store import Location, check_lease, without_retries
from keblm_ray.train import profiling
from keblm_ray.train.engine import COPIES_OF_THE_WEIGHTS, TrainStep

if TYPE_CHECKING:
    from keblm_ray.train.learners import Learner

log = logging.getLogger(__name__)

CHECK_STEPS = 64
LOCAL_SECONDS, LOCAL_ROUNDS = 3, 64
SAMPLE_BYTES = {"cpu": 0.3e9, "cuda": 4e9}
"""A timed pass holds at most this in half precision, so that any recipe can be planned here."""
SHARE_OF_A_BARE_LOOP = 0.7
"""A worker reaches this share of the rate, on cores that Ray, tokenizing and others also use."""
WORKER_BYTES = 0.2e9
"""A worker holds this beyond the libraries of this process, for DeepSpeed and waiting batches."""

Estimates = dict[str, StageEstimate]


def project(schedule: Sequence[ScheduledStage], hardware: Hardware) -> Estimates:
    """Works the costs out for GPUs that need not be there. It includes start-up and compiling."""
    estimates = {}
    for entry in (entry for entry in schedule if entry.work):
        sample = sampled_steps(entry.stage, entry.first_step, entry.steps)
        cost = hardware.step_cost(entry.stage, sample, entry.group.workers)
        estimates[entry.name] = StageEstimate(entry.group.workers, entry.steps_left, cost)
    return estimates


def time_locally(schedule: Sequence[ScheduledStage], capacity: Capacity) -> Estimates:
    """Times a few examples of each stage, and scales them up. It omits start-up and scoring."""
    from keblm_ray.train.learners import make_learner  # It imports transformers.

    schedule = [entry for entry in schedule if entry.work]
    device = choose_device("cuda" if capacity.use_gpu else "cpu")
    libraries = 0 if capacity.use_gpu else psutil.Process().memory_info().rss + WORKER_BYTES
    estimates: Estimates = {}
    with TemporaryDirectory(prefix="keblm-") as scratch:
        stages = relocate_stages(Location.of(scratch), schedule)
        for entry, stage in zip(schedule, stages, strict=True):
            torch.set_num_threads(entry.group.threads)
            with on_out_of_memory(StageError(f"{stage.name} ran out of memory on the GPU.")):
                profile = _profile(entry, make_learner(stage.with_settings(compile=False), device))
            cost = _scale_up(entry, profile, libraries)
            estimates[entry.name] = StageEstimate(entry.group.workers, entry.steps_left, cost)

    # Adapters that share cores slow each other down. The last stage has them all.
    timed = [(entry.group, estimates[entry.name].seconds) for entry in schedule[:-1]]
    for entry, seconds in zip(schedule, capacity.concurrent_seconds(timed), strict=False):
        cost = replace(estimates[entry.name].cost, seconds=seconds / entry.steps_left)
        estimates[entry.name] = estimates[entry.name]._replace(cost=cost)
    return estimates


@dataclass(frozen=True)
class _Profile:
    seconds_per_flop: float
    update_seconds: float
    weight_bytes: int
    pass_bytes: float
    """The largest pass holds this at its real size."""
    is_split: bool
    """If so, `micro_batch_size` splits any step."""


def _profile(entry: ScheduledStage, learner: "Learner") -> _Profile:
    """Times whole rounds of replay. It stores the weights, so that consolidation has adapters."""
    stage, device, workers = learner.stage, learner.device, entry.group.workers
    settings = stage.objective
    optimizer = torch.optim.AdamW(learner.weights.values(), lr=0.0, fused=True)
    step = TrainStep(learner.weights, optimizer, settings.precision, settings.clip)
    round_steps = 2 * len(stage.adapters) or 1
    batches = make_steps(stage, entry.first_step, entry.first_step + LOCAL_ROUNDS * round_steps)
    parts = (batch.split(workers)[0] for batch in batches)

    def run_pass(sample: MicroBatch) -> None:
        check_lease()
        step.backward(partial(learner.loss, sample))

    gradient_bytes, peaks, passes = profiling.bytes_held(learner.weights.values()), [], []
    for part in islice(parts, round_steps):  # This round also warms up.
        sample = _sample(stage, part, device)
        optimizer.zero_grad()  # So that each peak has the gradients in it.
        peak = max(0, profiling.peak_bytes(partial(run_pass, sample), device) - gradient_bytes)
        passes.append(settings.passes(part.examples, workers))
        peaks.append(peak * len(part.batch.ids) / passes[-1] / len(sample.batch.ids))
    optimizer.step()  # The first also makes the moments.

    rates, spent = [], 0.0
    while spent < LOCAL_SECONDS and (timed_parts := list(islice(parts, round_steps))):
        samples = [_sample(stage, part, device) for part in timed_parts]
        seconds = sum(profiling.seconds(partial(run_pass, sample), device) for sample in samples)
        rates.append(seconds / sum(training_work(stage, sample).flop for sample in samples))
        spent += seconds
    learner.save()

    model_bytes = profiling.bytes_held(learner.fused.state_dict().values())
    return _Profile(
        seconds_per_flop=median(rates),
        update_seconds=profiling.seconds(step.apply_gradients, device),
        weight_bytes=model_bytes + COPIES_OF_THE_WEIGHTS * gradient_bytes,
        pass_bytes=max(peaks),
        is_split=max(passes) > 1,
    )


def _sample(stage: Stage, part: MicroBatch, device: torch.device) -> MicroBatch:
    share = SAMPLE_BYTES[device.type] / (bytes_per_token(stage)[1] * len(part.batch.ids))
    most = min(part.examples, stage.objective.micro_batch_size or part.examples)
    return part.head(min(most, max(2, int(share * part.examples))))


def _scale_up(entry: ScheduledStage, profile: _Profile, library_bytes: float) -> StepCost:
    assert entry.work
    stage, on_gpu = entry.stage, entry.group.use_gpu
    tokens, flop = (total / entry.steps_left / entry.group.workers for total in entry.work)
    held, is_split = profile.pass_bytes, profile.is_split
    if on_gpu and not stage.objective.micro_batch_size:
        room = SHARE_OF_MEMORY * (torch.cuda.mem_get_info()[1] - profile.weight_bytes)
        held, is_split = min(held, room), held > room
    # On a CPU, the memory of training's many small tensors is not reused for scoring's large ones.
    scoring = _held_out_logit_bytes(stage)
    held = max(held, scoring) if on_gpu else held + scoring
    flop *= recompute_factor(stage, is_split, checkpoints_layers=False)  # The timing has those.
    seconds = profile.seconds_per_flop * flop + profile.update_seconds
    return StepCost(
        seconds=seconds if on_gpu else seconds / SHARE_OF_A_BARE_LOOP,
        peak_bytes=library_bytes + profile.weight_bytes + held,
        is_batch_too_small=on_gpu and tokens < TOKENS_WORTH_A_GPU,
    )


def _held_out_logit_bytes(stage: Stage) -> int:
    """Counts the largest held-out batch's logits and their log-probabilities, in float32."""
    datasets = (dataset for scored in (stage, *stage.adapters) for dataset in scored.datasets)
    masked = [dataset.name for dataset in datasets if dataset.objective.loss.masked_share]
    held_out = held_out_batches(stage) if masked else {}
    rows = max((len(batch.rows) for name in masked for batch in held_out[name]), default=0)
    return 2 * 4 * rows * stage.backbone.shape.vocabulary


@dataclass(frozen=True)
class CheckedStage:
    name: str
    group: WorkerGroup
    timing: Timing
    estimate: StageEstimate | None
    """There is none if the stage's steps depend on data of which only a sample was read."""


@dataclass(frozen=True)
class Check:
    nodes: int
    stages: list[CheckedStage]
    seconds: float | None
    """All the training that is left is estimated to take this long, if every stage's is."""
    samples: tuple[str, ...]
    """Only a sample of each of these sources was read."""


def check(plan: Plan, watch: Watcher) -> Check:
    """Tries each node, and runs each stage's first steps. It keeps only fully prepared data."""
    scratch = plan.run.checks
    with pipeline.joined_cluster(plan) as (cluster, capacity), ExitStack() as stack:
        scratch.discard()  # A killed check may have left it.
        stack.callback(scratch.discard)
        pipeline.check_fit(plan, capacity)
        require_weights(plan)
        pipeline.share_backbone(plan, cluster)
        nodes = _check_nodes(plan, cluster, capacity, scratch)
        sample, jobs = _jobs_to_rehearse(plan, cluster, capacity)
        schedule = [entry for entry in jobs if entry.work]
        short_runs = list(map(_shortened, schedule, relocate_stages(scratch / "stages", schedule)))
        supervisor = Supervisor(cluster, capacity)
        for phase in (short_runs[:-1], short_runs[-1:]):
            supervisor.run_stages(
                phase, tick=lambda: watch({entry.name: entry.status() for entry in short_runs})
            )
            if causes := describe_failures(phase):
                raise StageError(f"{causes}\nThe log is {plan.run.log}.")
        stages = list(map(_read_timing, schedule, short_runs))
        for index, entry in enumerate(schedule):
            if sample and not sample.has_real_steps(entry.stage):
                stages[index] = replace(stages[index], estimate=None)
    estimates = [stage.estimate for stage in stages if stage.estimate]
    seconds = run_seconds(estimates, capacity) if len(estimates) == len(stages) else None
    return Check(nodes, stages, seconds, sample.samples if sample else ())


def _jobs_to_rehearse(
    plan: Plan, cluster: Cluster, capacity: Capacity
) -> tuple[SamplePlan | None, list[ScheduledStage]]:
    """Prepares a sample of large sources, or else all the data."""
    if sample := SamplePlan.of(plan):
        log.info(f"Of {' and '.join(sample.samples)}, only a sample is read and counted.")
        try:
            return sample, pipeline.prepared_jobs(sample, cluster, capacity)
        except InputError as error:
            if not all(tables.is_done for tables in sample.tables.values()):
                raise
            log.debug(error)
            log.info("The sample gives too few examples, so all the data is prepared.")
    return None, pipeline.prepared_jobs(plan, cluster, capacity)


def _check_nodes(plan: Plan, cluster: Cluster, capacity: Capacity, scratch: Location) -> int:
    """Returns the number of nodes, or raises with the first problem of each."""
    usable = [node for node in capacity.nodes if capacity.use_gpu or not node.gpus]
    launch_node_types(cluster, usable)
    files = pipeline.files_for_nodes(plan.tables)
    log.info("Trying the sources, --out and the backbone from each node.")
    problems = check_each_node(partial(_first_problem, files, scratch, plan.final.backbone))
    if lines := [f"On {node}, {problem}" for node, problem in problems.items() if problem]:
        raise StageError("\n".join(lines))
    return len(problems)


def _first_problem(
    files: dict[str, Location], scratch: Location, backbone: Backbone, node: str
) -> str | None:
    from keblm_ray.model.huggingface import load_masked_lm

    def read(file: Location) -> None:
        with file.open() as stream:
            stream.read(1)

    def write(file: Location) -> None:
        file.write_bytes(b"written")
        read(file)
        file.delete()

    attempts = {f"{key} cannot be read": partial(read, file) for key, file in files.items()}
    attempts["--out cannot be written"] = partial(write, scratch / f"nodes/{node}")
    attempts["the backbone cannot be loaded"] = partial(load_masked_lm, backbone)
    for problem, attempt in attempts.items():
        try:
            with without_retries():
                attempt()
        except Exception as error:  # The libraries raise every kind.
            return without_secrets(f"{problem}: {error}")
    return None


def _shortened(entry: ScheduledStage, stage: Stage) -> ScheduledStage:
    """Returns a run of a few rounds of replay, which reads its clock only after whole rounds."""
    round_steps = 2 * max(1, len(stage.adapters))
    stage = stage.with_settings(log_every=round_steps, checkpoint_every=round_steps, max_restarts=0)
    steps = round_steps * max(2, CHECK_STEPS // round_steps)
    return ScheduledStage(replace(stage, is_check=True), steps, entry.group, "waiting")


def _read_timing(entry: ScheduledStage, short_run: ScheduledStage) -> CheckedStage:
    assert entry.work
    timing, group = Timing.read(short_run.stage.timing_file), short_run.group
    if group.use_gpu and timing.device == "CPU":
        log.warning(f"{entry.name} holds GPUs that torch cannot see, and was timed on CPUs.")
    cost = StepCost(entry.work.tokens / entry.steps_left / timing.tokens_per_second)
    estimate = StageEstimate(group.workers, entry.steps_left, cost)
    return CheckedStage(entry.name, group, timing, estimate)
