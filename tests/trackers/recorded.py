"""Reads back what the trackers have stored."""

import json
import struct
from collections import defaultdict

BLOCK, FILE_HEADER, CHUNK_HEADER = 32 * 1024, 7, 7
WHOLE, LAST = 1, 4


def mlflow_runs(uri, name):
    """Returns the runs of this name, oldest first, with the (step, value) pairs of each metric."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name("keblm-ray").experiment_id
    runs = client.search_runs([experiment], f"run_name = '{name}'", order_by=["start_time"])

    def history(run, name):
        return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))

    return [(run, {name: history(run, name) for name in run.data.metrics}) for run in runs]


def wandb_records(file):
    """Yields the messages of an offline run's log, which has LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message = file.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(content):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        message += content[at + CHUNK_HEADER : (at := at + CHUNK_HEADER + size)]
        if kind in (WHOLE, LAST):
            yield Record.FromString(message)
            message = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_curves(rows):
    """Returns the (step, value) pairs of each metric, in the order of the rows."""
    curves = defaultdict(list)
    for row in rows:
        [axis] = (key for key in row if key.endswith("/step"))
        for key in (key for key in row if key != axis and not key.startswith("_")):
            curves[key].append((row[axis], row[key]))
    return dict(curves)
