"""Sends a record to MLflow. The store itself says what it has, so nothing arrives twice."""

import os
import time
from dataclasses import dataclass
from functools import partial

from keblm_ray.store import thread_map
from keblm_ray.trackers.record import PROJECT, Point, TrackerRecord, metric_name

TAG = "keblm_ray.id"
STATUSES = {None: "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


@dataclass
class _Run:
    id: str
    params: set[str]
    steps: set[tuple[str, int]]
    """Holds each metric's name with each step at which the run has it."""
    latest: dict[str, float]


class MlflowTracker:
    """Uses the client, since `start_run` would add the user's name, the script and its commit."""

    def __init__(self) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        # The next round tries again. MLflow's own retries would take minutes.
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        from mlflow import MlflowClient

        self.client = MlflowClient()
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._named_experiment()
        self._runs: dict[str, _Run] = {}

    def send(self, record: TrackerRecord, points: list[Point]) -> None:
        from mlflow.entities import Metric, Param

        # A request that fails may still have been stored, so the run is then read again.
        run, now = self._runs.pop(record.id, None) or self._open(record, points), time.time()
        metrics = [
            Metric(name, value, int(1000 * point.time), point.step)
            for point in points
            for name, value in point.metrics.items()
            if (name, point.step) not in run.steps
        ]
        scores = {metric_name(name): value for name, value in record.scores.items()}
        changed = (name for name in scores if scores[name] != run.latest.get(name))
        metrics += [Metric(name, scores[name], int(1000 * now), 0) for name in changed]
        # MLflow refuses to change a parameter. One that changes the model also changes the id.
        unsent = record.settings.keys() - run.params
        params = [Param(key, str(record.settings[key])) for key in sorted(unsent)]
        self.client.log_batch(run.id, metrics, params, synchronous=True)
        if record.outcome:
            self.client.set_terminated(run.id, STATUSES[record.outcome])
        run.params |= unsent
        run.steps |= {(metric.key, metric.step) for metric in metrics}
        run.latest |= scores
        self._runs[record.id] = run

    def _named_experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        found = self.client.get_experiment_by_name(name)
        return found.experiment_id if found else self.client.create_experiment(name)

    def _open(self, record: TrackerRecord, points: list[Point]) -> _Run:
        client, started = self.client, min((point.time for point in points), default=time.time())
        if found := client.search_runs([self.experiment], f"tags.`{TAG}` = '{record.id}'"):
            run = found[0]
            client.update_run(run.info.run_id, STATUSES[None])
        else:
            tags = {TAG: record.id}
            run = client.create_run(self.experiment, int(1000 * started), tags, record.name)
        id, latest = run.info.run_id, run.data.metrics
        histories = thread_map(partial(client.get_metric_history, id), latest, threads=8)
        steps = {(metric.key, metric.step) for history in histories for metric in history}
        return _Run(id, set(run.data.params), steps, dict(latest))
