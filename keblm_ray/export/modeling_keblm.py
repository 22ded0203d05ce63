"""An encoder whose layers each end in a fusion of knowledge adapters. Written by keblm-ray.

It needs only torch and transformers. The adapters' and the fusion's matrices have been multiplied
together, so that each layer has three more products.
"""

import transformers
from torch import Tensor, nn


class FusedNorm(nn.LayerNorm):
    """A layer's last norm. The adapters read its usual output, and it then runs once more."""

    def __init__(self, width: int, eps: float, adapters: int, units: int) -> None:
        super().__init__(width, eps)
        self.adapters, self.units = adapters, units
        self.down = nn.Linear(width, adapters * units)
        self.query = nn.Linear(width, adapters * units)
        self.value = nn.Linear(adapters * units, width, bias=False)

    def forward(self, residual: Tensor) -> Tensor:
        h = super().forward(residual).flatten(0, -2)
        z = self.down(h).relu().view(-1, self.adapters, self.units)
        scores = (self.query(h).view_as(z) * z).sum(-1, keepdim=True)
        knowledge = self.value((scores.softmax(1) * z).flatten(1))
        return super().forward(residual + knowledge.view_as(residual))


def add_fusion(model: transformers.PreTrainedModel) -> None:
    fusion = model.config.fusion
    for name in fusion["norms"]:
        own = model.base_model.get_submodule(name)
        fused = FusedNorm(own.normalized_shape[0], own.eps, fusion["adapters"], fusion["units"])
        model.base_model.set_submodule(name, fused)


class FusedConfig(transformers.BertConfig):
    # With the backbone's own type, the library would load it without the fusion, and not say so.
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
