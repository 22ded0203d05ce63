"""Writes a model as an ONNX graph for any batch and length, in float32 and in int8."""

import logging
import re
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper
from onnxruntime import InferenceSession
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from keblm_ray.model.pooling import SentenceModules

FLOAT32 = "onnx/model.onnx"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
OPSET = 17
"""This is the first that has LayerNorm, and so the one that most runtimes can read."""
INT8 = "onnx/model_int8.onnx"
MAX_ERROR_OF_A_PRODUCT = 0.07
"""A product stays exact if rounding changes its output by more. The worst exceed 0.5."""
ALWAYS_EXACT = re.compile(r"/classifier/|/mlp/(block/)?Wo/|/mlp/knowledge/")
"""This matches a head, and products of ModernBERT that suffer even where a few texts do not."""
SAMPLE = [
    "nausea",
    "renal cyst",
    "Type 2 diabetes mellitus",
    "shortness of breath on exertion",
    "Mutations in BRCA1 raise the risk of breast and ovarian cancer.",
    "She was given 40 mg of furosemide for acute heart failure, and her breathing improved.",
]
"""The errors are measured on these texts."""


class Outputs(nn.Module):
    """Returns an encoder's hidden states and pooled vectors, or else a head's logits."""

    def __init__(self, model: Any, modules: SentenceModules | None) -> None:
        super().__init__()
        self.model, self.sentence_modules = model, modules
        self.names = ["last_hidden_state", "sentence_embedding"] if modules else ["logits"]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        output = self.model(**dict(zip(INPUTS, inputs, strict=False)))
        if not (modules := self.sentence_modules):
            return (output.logits,)
        hidden = output.last_hidden_state
        mask = inputs[1].to(hidden.dtype)
        if modules.skipped:
            mask = mask * (mask.cumsum(1) > modules.skipped)
        return hidden, modules.of_padded(hidden, mask)


def write_graph(outputs: Outputs, sample: dict[str, Tensor], folder: Path) -> None:
    """Traces the model on `sample`, which needs padding, or the graph would leave out the mask."""
    file, axes = folder / FLOAT32, {0: "batch", 1: "length"}
    file.parent.mkdir()
    with torch.no_grad():
        shapes = dict(zip(outputs.names, outputs(*sample.values()), strict=True))
    dynamic = dict.fromkeys(sample, axes)
    dynamic |= {name: axes if out.ndim == 3 else {0: "batch"} for name, out in shapes.items()}
    with warnings.catch_warnings(action="ignore"):  # Of traced branches. The result is checked.
        torch.onnx.export(
            outputs.eval(),
            tuple(sample.values()),
            str(file),
            input_names=list(sample),
            output_names=outputs.names,
            dynamic_axes=dynamic,
            opset_version=OPSET,
            dynamo=False,
        )


def open_graph(file: Path) -> InferenceSession:
    return InferenceSession(file, providers=["CPUExecutionProvider"])


def write_int8(folder: Path, sample: dict[str, np.ndarray]) -> None:
    """Writes the graph with its matrix products in int8, but for those that rounding would spoil.

    ONNX Runtime rounds a product's whole input to 256 levels. In some layers of most encoders, a
    few values are so large that all others then vanish. Which layers those are depends on the
    weights, so we measure it on `sample`, which is `SAMPLE`, tokenized. Weights get seven bits,
    since with eight their sums overflow on CPUs without VNNI.
    """
    file = folder / FLOAT32
    model = onnx.load(file, load_external_data=False)
    weights = {weight.name: weight for weight in model.graph.initializer}
    _read_shared_weights_directly(model.graph, weights)
    products = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    products = [node for node in products if node.input[1] in weights]
    inputs = _inputs_of(products, model, sample, file.with_name("probe.onnx"))
    onnx.load_external_data_for_model(model, str(file.parent))
    exact = []
    for node in products:
        weight = numpy_helper.to_array(weights[node.input[1]])
        weight = weight.T if node.op_type == "Gemm" else weight  # As torch exports a linear layer.
        error = _rounding_error(inputs[node.input[0]], weight)
        if error > MAX_ERROR_OF_A_PRODUCT or ALWAYS_EXACT.search(node.name):
            exact += [node.name, f"{node.name}_MatMul"]  # The library renames a Gemm.

    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It advises a preprocessing that transformers do not need.
    try:
        quantize_dynamic(
            model, folder / INT8, per_channel=True, reduce_range=True, nodes_to_exclude=exact
        )
    finally:
        logging.disable(earlier)


def _read_shared_weights_directly(graph: GraphProto, weights: Container[str]) -> None:
    """Removes the Identity nodes through which layers share a weight, as ALBERT's do.

    The quantizer would not find the weight there, and would leave all those layers as they are.
    """
    copies = [
        node for node in graph.node if node.op_type == "Identity" and node.input[0] in weights
    ]
    originals = {node.output[0]: node.input[0] for node in copies}
    for node in copies:
        graph.node.remove(node)
    for node in graph.node:
        node.input[:] = [originals.get(name, name) for name in node.input]


def _inputs_of(
    nodes: list[NodeProto], model: ModelProto, sample: dict[str, np.ndarray], scratch: Path
) -> dict[str, np.ndarray]:
    """Runs `sample`. `scratch` must lie beside the graph, where a large one keeps its weights."""
    names = sorted({node.input[0] for node in nodes} - {out.name for out in model.graph.output})
    probe = ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(probe, scratch)
    values = open_graph(scratch).run(None, sample)
    scratch.unlink()
    return {out.name: value for out, value in zip(probe.graph.output, values, strict=True)}


def _rounding_error(inputs: np.ndarray, weight: np.ndarray) -> float:
    """Returns the median token's relative error in inputs @ weight. `weight` is [in, out]."""
    inputs = inputs.reshape(-1, len(weight))
    span = max(inputs.max(), 0) - min(inputs.min(), 0)
    exact = inputs @ weight
    rounded = _rounded(inputs, span / 255) @ _rounded(weight, np.abs(weight).max(0) / 64)
    sizes = np.linalg.norm(exact, axis=1).clip(1e-30)
    return float(np.median(np.linalg.norm(rounded - exact, axis=1) / sizes))


def _rounded(values: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    return np.round(values / np.maximum(step, 1e-30)) * step
