"""Compares the speed, outputs and scores of a model's ONNX graphs with our own forward pass.

It prints JSON Lines.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import keblm_ray
from keblm_ray.export.onnx_graph import FLOAT32, INT8, open_graph
from keblm_ray.model.batch import Batch, Forward
from keblm_ray.model.products import centred_cosine
from keblm_ray.tasks.grid import load_evaluators
from keblm_ray.train.profiling import seconds

CPU = torch.device("cpu")
ROWS_FOR_ONE_KEPT = 20


class Timed:
    def __init__(self, forward: Forward) -> None:
        self.forward, self.seconds, self.tokens = forward, 0.0, 0
        self.kept: list[Tensor] = []

    def __call__(self, batch: Batch) -> Tensor:
        outputs = []
        self.seconds += seconds(lambda: outputs.append(self.forward(batch)), CPU)
        self.tokens += len(batch.ids)
        self.kept.append(outputs[0][::ROWS_FOR_ONE_KEPT].clone())
        return outputs[0]


def through_graph(file: Path) -> Forward:
    session = open_graph(file)

    def forward(batch: Batch) -> Tensor:
        is_real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        inputs = {input.name: np.zeros(is_real.shape, np.int64) for input in session.get_inputs()}
        inputs["input_ids"][is_real], inputs["attention_mask"][is_real] = batch.ids, 1
        [hidden] = session.run(["last_hidden_state"], inputs)
        return torch.from_numpy(hidden[is_real][batch.rows])

    return forward


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exported", description=__doc__)
    parser.add_argument("model", help="one without a head")
    parser.add_argument("tasks", nargs="+", help="for linking or similarity, scored on dev")
    options = parser.parse_args()
    model = keblm_ray.load(options.model, device="cpu")
    tasks = load_evaluators(options.tasks, "dev")
    original = model._encoder
    with TemporaryDirectory() as folder, torch.no_grad():
        model.export(folder, int8=True)
        graphs = {name: through_graph(Path(folder, name)) for name in (FLOAT32, INT8)}
        outputs = {}
        for name, forward in {"keblm-ray": original.forward, **graphs}.items():
            timed = Timed(forward)
            encoder = replace(original, forward=timed, _cache={})
            scores = {}
            for task in tasks:
                score = task.evaluate(encoder, model._saved.pooling)[task.main_metric]
                scores[task.name] = round(100 * score, 1)
            outputs[name] = torch.cat(timed.kept)
            line = {
                "runtime": name,
                "tokens_per_second": round(timed.tokens / timed.seconds),
                "cosine": round(centred_cosine(outputs["keblm-ray"], outputs[name]).item(), 3),
            }
            print(json.dumps(line | scores), flush=True)


if __name__ == "__main__":
    main()
