"""Converts a fused model and its head to transformers' own classes."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from keblm_ray.errors import InputError
from keblm_ray.export.modeling_keblm import add_fusion
from keblm_ray.model.fused import FusedModel
from keblm_ray.model.fusion import Adapter, FoldedFusion, Fusion
from keblm_ray.model.huggingface import load_config

CLASS_SUFFIXES = {
    None: "Model",
    "pairs": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
}
"""The names of the library's classes end in these, by the task of their head."""
SMALL = 2**-10
"""Logits that are scaled by this pass through tanh almost unchanged."""
LARGE = 16
"""Beside a unit of this size, such logits change a norm's divisor by about a millionth."""


@torch.no_grad()
def to_transformers(fused: FusedModel, task: str | None, labels: list[str]) -> Any:
    """Returns an equal model on the CPU, in evaluation mode. `labels` name the head's rows."""
    config = load_config(fused.backbone.name, fused.backbone.revision)
    config.dtype = torch.float32  # A backbone may have been published in half precision.
    if task:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: row for row, label in enumerate(labels)}
        if config.model_type == "modernbert":  # As `_set_head` needs it.
            config.classifier_pooling, config.classifier_activation = "cls", "gelu"
            config.classifier_bias = True
    with torch.random.fork_rng(devices=[]):
        model = auto_class(task).from_config(config, attn_implementation="eager")
        weights = fused.model.base_model.state_dict()
        missing, _ = model.base_model.load_state_dict(weights, strict=False)
        if fused.adapters:
            _add_folded(model, _folded(fused))
    for name in missing:  # The pooler, which a masked-LM model lacks. It should not be random.
        weight = model.base_model.get_parameter(name)
        nn.init.eye_(weight) if weight.ndim == 2 else nn.init.zeros_(weight)
    if task:
        assert isinstance(fused.head, nn.Linear)
        _set_head(model.eval(), fused.head.weight.cpu(), fused.head.bias.cpu(), task)
    return model.eval()


def auto_class(task: str | None) -> Any:
    return getattr(transformers, "AutoModel" + CLASS_SUFFIXES[task].removeprefix("Model"))


def _folded(fused: FusedModel) -> dict[str, FoldedFusion]:
    """Returns each layer's fusion, by the name of the module that it follows."""
    fusions, adapters, modules = [], [], []
    slots: Any = fused.model.base_model.named_modules()
    for name, slot in slots:
        if getattr(slot, "adapter_fusion_layer", None):
            fusions += slot.adapter_fusion_layer.values()
            adapters.append([Adapter(slot.adapters[adapter]) for adapter in fused.adapters])
            modules.append(f"{name.rpartition('.')[0]}.{fused.backbone.architecture.last_module}")
    folded = Fusion(fusions, adapters).eval().folded(is_learning=False)
    return dict(zip(modules, folded, strict=True))


def _add_folded(model: Any, folded: dict[str, FoldedFusion]) -> None:
    first = next(iter(folded.values()))
    units = first.value.shape[1] // first.adapters
    model.config.fusion = {"modules": list(folded), "adapters": first.adapters, "units": units}
    add_fusion(model)
    for name, fusion in folded.items():
        weights = {"value.weight": fusion.value}
        weights["down.weight"], weights["down.bias"] = fusion.down
        weights["query.weight"], weights["query.bias"] = fusion.query
        model.base_model.get_submodule(name).knowledge.load_state_dict(weights)


def _set_head(model: Any, weight: Tensor, bias: Tensor, task: str) -> None:
    """Makes the library's head give the logits of ours, which is one linear layer.

    Its head for pairs is two layers, with an activation f between them.
    The first gets our logits x, once as εx and once as −εx, and the second takes
    f(εx) − f(−εx). For ReLU and GELU that is exactly εx, and for tanh it is nearly 2εx.
    ModernBERT's heads also have a norm after f. A large constant in one more unit makes that
    divide by nearly the same number for any x.
    """
    beside_the_encoder = set(model.modules()) - set(model.base_model.modules())
    norms = [module for module in beside_the_encoder if isinstance(module, nn.LayerNorm)]
    *_, first, last = (module for module in model.modules() if isinstance(module, nn.Linear))
    if task == "tagging" and not norms:
        last.load_state_dict({"weight": weight, "bias": bias})
        return
    count = len(bias)
    if count > (most := (first.out_features - len(norms)) // 2):
        raise InputError(f"The library's head has room for {most} labels.")
    for parameter in (*first.parameters(), *last.parameters()):
        parameter.zero_()
    last.weight[:, : 2 * count] = torch.cat([torch.eye(count), -torch.eye(count)], 1)
    first.bias[:count], first.bias[count : 2 * count] = SMALL, -SMALL
    for norm in norms:
        norm.reset_parameters()
        first.bias[-1] = LARGE
    any_text = torch.ones(1, 2, dtype=torch.int64)
    last.weight /= model(any_text, attention_mask=any_text).logits.flatten()[0]
    first.weight[: 2 * count] = SMALL * torch.cat([weight, -weight])
    first.bias[: 2 * count] = SMALL * torch.cat([bias, -bias])
