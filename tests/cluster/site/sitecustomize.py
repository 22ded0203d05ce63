"""Puts a ledger, and gates, around the real step of every worker that has this on its path."""

import json
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def with_ledger(step):
    def noted(engine, part, update):
        import ray
        import torch.distributed as dist

        from tests.cluster.ledger import example_ids

        folder, stage = Path(os.environ["LEDGER"]), engine.learner.stage.name
        gate = folder / f"hold-{stage}-{part.step}"
        while gate.exists():
            gate.with_suffix(f".{os.getpid()}").touch()
            time.sleep(0.1)
        if (folder / f"slow-{stage}").exists():
            time.sleep(1)
        if (folder / f"fail-{stage}").exists():
            raise RuntimeError("a fault that stays")
        loss = step(engine, part, update)
        line = {
            "stage": stage,
            "attempt": os.environ["MASTER_PORT"],
            "step": part.step,
            "workers": dist.get_world_size(),
            "node": ray.get_runtime_context().get_node_id(),
            "time": time.time(),
            "examples": example_ids(part),
        }
        with (folder / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        return loss

    return noted


def note_steps(module):
    module.Engine.step = with_ledger(module.Engine.step)


def grow_for_any_gain(module):
    module.SECONDS_WORTH_A_RESTART = 0  # A test's whole stage is shorter than a restart.


class AfterImport:
    """Importing the engine now would load DeepSpeed into each of Ray's processes."""

    def find_spec(self, name, path, target=None):
        changes = {
            "keblm_ray.train.engine": note_steps,
            "keblm_ray.pretrain.supervisor": grow_for_any_gain,
        }
        if name not in changes:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            changes[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterImport())
