"""Defines an encoder whose layers each end in a fusion of knowledge adapters, for keblm-ray.

It needs only torch and transformers. The adapters' and the fusion's matrices have been multiplied
together, so that each layer has three more products.
"""

import transformers
from torch import Tensor, nn


class Knowledge(nn.Module):
    """Computes what the fused adapters add to a layer's output."""

    def __init__(self, width: int, adapters: int, units: int) -> None:
        super().__init__()
        self.adapters, self.units = adapters, units
        self.down = nn.Linear(width, adapters * units)
        self.query = nn.Linear(width, adapters * units)
        self.value = nn.Linear(adapters * units, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        h = hidden.flatten(0, -2)
        z = self.down(h).relu().view(-1, self.adapters, self.units)
        scores = (self.query(h).view_as(z) * z).sum(-1, keepdim=True)
        return self.value((scores.softmax(1) * z).flatten(1)).view_as(hidden)


class FusedNorm(nn.LayerNorm):
    """Replaces a layer's last norm. The adapters read its usual output, and it then runs again."""

    def __init__(self, norm: nn.LayerNorm, knowledge: Knowledge) -> None:
        super().__init__(norm.normalized_shape[0], norm.eps)
        self.weight, self.bias, self.knowledge = norm.weight, norm.bias, knowledge

    def forward(self, residual: Tensor) -> Tensor:
        return super().forward(residual + self.knowledge(super().forward(residual)))


class FusedFeedForward(nn.Module):
    """Wraps ModernBERT's last block, which no norm follows. Adapters read input plus output."""

    def __init__(self, block: nn.Module, knowledge: Knowledge) -> None:
        super().__init__()
        self.block, self.knowledge = block, knowledge

    def forward(self, normed: Tensor) -> Tensor:
        output = self.block(normed)
        return output + self.knowledge(normed + output)


def add_fusion(model: transformers.PreTrainedModel) -> None:
    fusion = model.config.fusion
    for name in fusion["modules"]:
        module = model.base_model.get_submodule(name)
        kind = FusedNorm if isinstance(module, nn.LayerNorm) else FusedFeedForward
        knowledge = Knowledge(model.config.hidden_size, fusion["adapters"], fusion["units"])
        model.base_model.set_submodule(name, kind(module, knowledge))


class FusedConfig(transformers.BertConfig):
    # With the backbone's module type, the library would load it without the fusion, and not say so.
    model_type = "keblm"


class FusedModel(transformers.BertModel):
    config_class = FusedConfig

    def __init__(self, config: FusedConfig) -> None:
        super().__init__(config)
        add_fusion(self)


class FusedForSequenceClassification(transformers.BertForSequenceClassification):
    config_class = FusedConfig

    def __init__(self, config: FusedConfig) -> None:
        super().__init__(config)
        add_fusion(self)


class FusedForTokenClassification(transformers.BertForTokenClassification):
    config_class = FusedConfig

    def __init__(self, config: FusedConfig) -> None:
        super().__init__(config)
        add_fusion(self)
