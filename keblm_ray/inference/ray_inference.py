"""Runs an inference job over a corpus, on a pool of Ray Data workers that each hold a predictor.

Ray is imported only when there is work for it, and once the log is open to take what it prints.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import psutil
import pyarrow as pa
import torch

from keblm_ray.cluster.startup import cluster_address, has_ray
from keblm_ray.data.prepared_source import PlannedInput, PreparedSource
from keblm_ray.data.shards import Runner, run_builds, run_here
from keblm_ray.errors import InputError, StageError, last_line, needs_gpu_memory
from keblm_ray.inference.batch_inference import Annotate, InferenceJob, LinkMentions, Predictor
from keblm_ray.inference.corpus import Corpus, CorpusPart, CorpusRecord, FileGroup, PredictionFolder
from keblm_ray.inference.job_identity import job_fingerprints, job_version
from keblm_ray.inference.texts import TextReader
from keblm_ray.runs.status import duration
from keblm_ray.sources.pubmed import Pubmed
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.store import Location, fingerprint, periodically, thread_map
from keblm_ray.store.cache_files import fill_cache, sharing_cache
from keblm_ray.store.lease import check_lease, hold_lease, reserve_folder
from keblm_ray.store.outputs import empty_folder
from keblm_ray.store.transfers import LeaseLost

if TYPE_CHECKING:
    from keblm_ray.cluster.nodes import Cluster, Node

log = logging.getLogger(__name__)

BYTES_WORTH_RAY = 500_000
"""Without a cluster, a smaller corpus is answered in this process, before Ray would have begun."""
MAX_MODELS_ON_A_NODE = 8
"""This limit is for CPUs. Processes share cores better than threads do, but each holds a model."""
BYTES_FOR_A_PART = 1e9
"""A worker needs this much for activations, and for weights that the driver has already freed."""
MAX_DEATHS_OF_A_PART = 5
"""A part that ends its worker this often is taken to be the cause, and ends the job."""
MAX_RETRIES = 50
"""This is Ray's own limit, for workers that die before they can note their attempt."""
SECONDS_BETWEEN_LINES = 30
_USUAL_CAUSE = "Most often, a machine has too little memory."


def predict_corpus(
    job: InferenceJob,
    path: Location,
    asked: TextReader,
    folder: Location,
    device: str | None,
    terminal: Callable[[Location], AbstractContextManager[object]],
) -> tuple[int, int]:
    """Predicts the rows that `folder` lacks, and counts all the corpus's rows and the cut ones."""
    if not PredictionFolder(folder).record.exists():
        empty_folder(folder.uri, "--out")
    job, corpus = job.with_absolute_paths(), Corpus.find(path, folder, asked)
    out = PredictionFolder(folder.as_private_as([*corpus.found.locations, *job.originals()]))
    if device not in (None, "cpu", "cuda"):
        raise InputError("--device: with --corpus it is cpu, or cuda for every GPU.")
    fingerprints, predictor = job_fingerprints(job), None
    if not (has_ray() or _is_worth_a_private_ray(corpus)):
        predictor = job.start(device)
    elif cluster_address() in (None, "local"):  # A cluster's driver may be too small for a model.
        job.start(device)  # Mistakes show at once, and workers find the names' vectors cached.
    commands = [fingerprint(name, asked.columns) for name in fingerprints]
    reserve_folder(out.record, CorpusRecord(job=commands[0]), entries=(), owner="a corpus")
    with hold_lease(out.state), terminal(out.log):
        record = out.resume(corpus, commands, job_version(job))
        try:
            rows = _predict_missing(job, fingerprints[0], corpus, record, out, device, predictor)
        except BaseException:
            out.texts.discard()  # It is a copy of the user's texts, and is quick to make again.
            raise
        out.clean_up()
        return rows, out.count_truncated()


def _is_worth_a_private_ray(corpus: Corpus) -> bool:
    sizes = accumulate(file.stored_size() for file in corpus.files.values())
    if all(size < BYTES_WORTH_RAY for size in sizes):
        return False
    from keblm_ray.cluster.connection import usable_cores

    return max(usable_cores(), torch.cuda.device_count()) > 1


def _predict_missing(
    job: InferenceJob,
    fingerprint: str,
    corpus: Corpus,
    record: CorpusRecord,
    out: PredictionFolder,
    device: str | None,
    predictor: Predictor | None,
) -> int:
    """Predicts with `predictor` in this process if there is one, and otherwise on Ray."""
    work = out.work_left(len(record.groups))
    if record.groups and not (work.unread or work.parts):
        return work.rows
    if predictor:
        _read_corpus(corpus, record, out, run_here)
        work = out.work_left(len(record.groups))
        _predict_here(work.parts, job, fingerprint, out, predictor)
        return work.rows
    from keblm_ray.cluster.connection import connected
    from keblm_ray.cluster.parallel import run_parallel

    with connected() as cluster:
        first = next(iter(corpus.files.values())).location
        job = job if cluster.is_private else job.with_downloads_in(out.texts)
        cluster.require_shared({"--out": out.record, "--corpus": first, **job.files()})
        if not record.groups or work.unread:
            _read_corpus(corpus, record, out, run_parallel)
            work = out.work_left(len(record.groups))
        if (
            len(work.parts) > 1
            and not cluster.is_private
            and isinstance(job, Annotate | LinkMentions)
        ):
            _index_once(job, out, cluster, device)
        if work.parts:
            predict_parts(work.parts, job, fingerprint, out, cluster, device)
    return work.rows


def _predict_here(
    rows: dict[CorpusPart, int],
    job: InferenceJob,
    fingerprint: str,
    out: PredictionFolder,
    predictor: Predictor | None = None,
) -> None:
    """Does what `predict_parts` does, with one worker in this process."""
    out.attempts.delete()
    pool = Pool(1, torch.get_num_threads(), use_gpu=False)
    worker = PartWorker(job, fingerprint, out, pool, out.columns(), predictor)
    parts = (pa.Table.from_pylist([vars(part)]) for part in sorted(rows))
    _follow((worker(part).to_pylist()[0] for part in parts), rows)


def _index_once(
    job: InferenceJob, out: PredictionFolder, cluster: "Cluster", device: str | None
) -> None:
    """Has one node index the dictionary, where each would otherwise do so for its own cache."""
    from keblm_ray.cluster.parallel import run_parallel

    log.info("Indexing the dictionary on one node, for all.")
    call = partial(_start_and_share, job, out.cache, "cpu" if device == "cpu" else None)
    run_parallel([call], **cluster.model_task_options(1, use_gpu=device != "cpu"))


def _start_and_share(job: InferenceJob, shared: Location, device: str | None) -> None:
    with needs_gpu_memory("for this job"), sharing_cache(shared):
        job.start(device)


def _read_corpus(
    corpus: Corpus,
    record: CorpusRecord,
    out: PredictionFolder,
    run: Runner,
) -> None:
    """Stores the texts of the unread groups, and gives `record` its groups if they are PubMed's."""
    log.info("Reading the corpus.")
    groups: list[FileGroup]
    if corpus.is_pubmed:  # As for a recipe, so each citation comes once, in its latest version.
        source = Pubmed(path=str(next(iter(corpus.files.values()))))
        files = corpus.found.pubmed_files
        parsed = out.texts / "parsed"
        inputs = thread_map(lambda file: PlannedInput.of((file,), None, parsed, False), files)
        abstracts = PreparedSource(source, inputs, out.texts / "abstracts")
        run_builds([abstracts.build()], run)
        groups = [{None: InputFile(file)} for file, _ in abstracts.shards()["documents"].files]
        record.groups = [[] for _ in groups]
        record.write(out.record)
    else:
        groups = [{name: corpus.files[name] for name in names} for names in record.groups]
    unread = out.work_left(len(groups)).unread
    run([partial(out.read_group, n, groups[n], corpus.reader) for n in unread])


@dataclass(frozen=True)
class Pool:
    workers: int
    threads: int
    use_gpu: bool

    @classmethod
    def on(cls, nodes: Sequence["Node"], device: str | None, parts: int, on_a_node: int) -> Self:
        """Gives each GPU one worker, or else shares out the cores, for `parts` parts."""
        gpus = sum(node.gpus for node in nodes)
        if device == "cuda" and not gpus:
            raise InputError("--device: it is cuda, and the cluster has no GPU.")
        if gpus and device != "cpu":
            return cls(min(gpus, parts), threads=1, use_gpu=True)
        cores = [int(node.cpus) for node in nodes]
        if not any(cores):
            raise InputError("The cluster has no CPU.")
        share = max(math.ceil(max(cores) / on_a_node), sum(cores) // parts)
        threads = min(share, max(cores))
        return cls(min(parts, sum(count // threads for count in cores)), threads, use_gpu=False)

    def __str__(self) -> str:
        return f"{self.workers} × " + ("1 GPU" if self.use_gpu else f"{self.threads} CPU")


@dataclass
class PartWorker:
    """Stores parts' predictions itself. Ray only learns which part is done, or why it is not."""

    job: InferenceJob
    fingerprint: str
    out: PredictionFolder
    pool: Pool
    columns: Sequence[str] = ()
    """Lists the columns of the parts that are already stored."""
    started: Predictor | None = None
    """A worker in the driver's process takes over the predictor that the driver has started."""

    def __call__(self, parts: pa.Table) -> pa.Table:
        [part] = parts.to_pylist()
        outcome = {"mistake": "", "failure": ""}
        try:
            with needs_gpu_memory("for this job"):
                self._predict(CorpusPart(**part))
        except InputError as error:
            outcome["mistake"] = str(error)
        except (StageError, OSError) as error:
            outcome["failure"] = str(error).partition("\n")[0]
        return pa.Table.from_pylist([part | outcome])

    def _predict(self, part: CorpusPart) -> None:
        if (self.out.folder / part.name).exists():  # An earlier worker died just after storing it.
            return
        # Ray's limit does not say which part it was, and counts against one that only waited.
        if self.out.note_attempt(part) >= MAX_DEATHS_OF_A_PART:
            [first] = self.out.texts_of(part).drop_columns("texts")[:1].to_pylist()
            start = f"line {first['line']} of {first['file']}" if first.get("file") else part.name
            raise StageError(
                f"A worker died {MAX_DEATHS_OF_A_PART} times while loading its model or answering "
                f"the rows from {start}. {_USUAL_CAUSE}"
            )
        torch.set_num_threads(self.pool.threads)
        table = self.out.texts_of(part)
        for name, column in self._predictor.columns(table["texts"].to_pylist()).items():
            table = table.append_column(name, column)
        self.out.write_part(part, table.drop_columns("texts"), self.columns)

    @cached_property
    def _predictor(self) -> Predictor:
        os.environ["RAYON_NUM_THREADS"] = str(self.pool.threads)  # The tokenizer reads this.
        fill_cache(self.out.cache)
        # A node may declare a GPU that it lacks, so each worker chooses its device.
        predictor = self.started or self.job.start(None if self.pool.use_gpu else "cpu")
        if job_fingerprints(self.job)[0] != self.fingerprint:
            raise InputError("A model or a dictionary has changed since the command began.")
        return predictor


def predict_parts(
    rows: dict[CorpusPart, int],
    job: InferenceJob,
    fingerprint: str,
    out: PredictionFolder,
    cluster: "Cluster",
    device: str | None,
) -> None:
    """Predicts the parts in `rows`, which has their numbers of rows, on a pool of workers."""
    import ray.data
    from ray.exceptions import OutOfMemoryError, RayActorError, RayError

    pool = Pool.on(cluster.max_nodes(), device, len(rows), models_on_a_node(cluster))
    log.info(f"Answering {sum(rows.values()):,} rows on {pool}.")
    out.attempts.delete()
    compute = ray.data.ActorPoolStrategy(
        min_size=1,  # The job then begins on whatever is free.
        max_size=pool.workers,
        initial_size=1 if cluster.autoscales else pool.workers,
        # A CPU takes minutes for a part, which should not wait for it while another is idle.
        max_tasks_in_flight_per_actor=2 if pool.use_gpu else 1,
    )
    items = ray.data.from_items(list(map(vars, sorted(rows))), override_num_blocks=len(rows))
    dataset = items.map_batches(
        PartWorker,
        fn_constructor_args=(job, fingerprint, out, pool, out.columns()),
        batch_size=1,
        batch_format="pyarrow",
        compute=compute,
        max_task_retries=MAX_RETRIES,  # Ray 2.64 is to drop this argument.
        max_restarts=MAX_RETRIES,  # Its memory monitor may kill each worker as it starts.
        num_gpus=int(pool.use_gpu),
        num_cpus=0 if pool.use_gpu else pool.threads,  # A node with GPUs may declare no CPU.
    )
    dataset.context.enable_progress_bars = False
    # By default a pool grows only if its workers each have a second task waiting.
    dataset.context.autoscaling_config.actor_pool_util_upscaling_threshold = 1.0
    try:
        with periodically(_stop_without_lease, seconds=1):
            _follow(dataset.iter_rows(), rows)
    except RayError as error:
        log.debug(error)
        cause = last_line(error)
        has_died = isinstance(error, RayActorError) and not error.actor_init_failed
        if has_died or isinstance(error, OutOfMemoryError):
            cause = f"Workers die as soon as they start. {_USUAL_CAUSE}"
        raise StageError(f"{cause}\nFinished parts are kept. The log is {out.log}.") from None


def _stop_without_lease() -> None:
    """Ends the pool if the lease is lost. The workers write without it, and a part takes long."""
    from keblm_ray.cluster.ray_internals import stop_datasets

    try:
        check_lease()
    except LeaseLost:
        stop_datasets()
        raise


def _follow(outcomes: Iterable[dict[str, Any]], rows: dict[CorpusPart, int]) -> None:
    """Logs the progress, and raises the first error that a worker reports."""
    total, done = sum(rows.values()), 0
    began = logged = time.monotonic()
    for outcome in outcomes:
        check_lease()  # It may have been lost before there was a pool to stop.
        if outcome["mistake"]:
            raise InputError(outcome["mistake"])
        if outcome["failure"]:
            raise StageError(f"{outcome['failure']}\nFinished parts are kept.")
        done, now = done + rows[CorpusPart(outcome["group"], outcome["number"])], time.monotonic()
        if now - logged >= SECONDS_BETWEEN_LINES and done < total:
            left = (total - done) * (now - began) / done
            log.info(f"{done:,} of {total:,} rows are done. {duration(left)} left.")
            logged = now


def models_on_a_node(cluster: "Cluster", further_bytes: int = 0) -> int:
    """Counts the workers that the node with the most CPUs has memory for."""
    # A worker needs `further_bytes` beyond what this process has loaded.
    size, free = psutil.Process().memory_info().rss, cluster.memory_of_largest_node()
    if cluster.is_private:  # psutil sees the whole host, but also what other programs hold.
        free = min(psutil.virtual_memory().available, free - size)
    return int(max(1, min(MAX_MODELS_ON_A_NODE, free / (size + further_bytes + BYTES_FOR_A_PART))))
