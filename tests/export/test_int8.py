"""The quantized graph, against the exact one."""

import numpy as np
import onnx
import transformers

import keblm_ray
from keblm_ray.export.onnx_graph import FLOAT32, INT8, open_graph
from tests.backbones import save_backbone


def error_of_int8(folder):
    inputs = {"input_ids": np.arange(5, 45)[None], "attention_mask": np.ones((1, 40), np.int64)}
    inputs["token_type_ids"] = np.zeros((1, 40), np.int64)
    outputs = []
    for session in (open_graph(folder / name) for name in (FLOAT32, INT8)):
        outputs.append(session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})[0])
    exact, rounded = outputs
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def exact_products(folder):
    """Their names. Attention's own two products have no weights."""
    graph = onnx.load(folder / INT8).graph
    weights = {each.name for each in graph.initializer}
    weights |= {node.output[0] for node in graph.node if node.op_type == "Identity"}
    return [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] in weights]


def test_modernberts_huge_activations_do_no_harm(tmp_path):
    folder = save_backbone(tmp_path / "modern", "modernbert")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    # The same answers, through one unit that is 1,000 times larger.
    for layer in model.model.layers:
        layer.mlp.Wi.weight[-1] *= 1000
        layer.mlp.Wo.weight[:, -1] /= 1000
    model.save_pretrained(folder)
    keblm_ray.load(folder).export(tmp_path / "out", int8=True)
    assert 0 < error_of_int8(tmp_path / "out") < 0.02


def test_only_the_product_that_reads_a_huge_activation_stays_exact(tmp_path):
    folder = save_backbone(tmp_path / "bert")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).requires_grad_(False)
    layer = model.bert.encoder.layer[1]
    layer.intermediate.dense.bias[-1] = 1000
    layer.output.dense.weight[:, -1] = 0
    model.save_pretrained(folder)
    keblm_ray.load(folder).export(tmp_path / "out", int8=True)
    assert exact_products(tmp_path / "out") == ["/model/encoder/layer.1/output/dense/MatMul"]
    assert 0 < error_of_int8(tmp_path / "out") < 0.05


def test_layers_that_share_their_weights_are_all_quantized(tmp_path):
    keblm_ray.load(save_backbone(tmp_path / "albert", "albert")).export(tmp_path / "out", int8=True)
    assert exact_products(tmp_path / "out") == []
    assert 0 < error_of_int8(tmp_path / "out") < 0.05
    assert sorted(x.name for x in (tmp_path / "out/onnx").iterdir()) == [
        "model.onnx",
        "model_int8.onnx",
    ]
