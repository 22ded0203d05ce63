"""Describes a backbone without holding its weights: its architecture, shape and tokenizer.

All that differs between architectures is in one record for each. Modules and configuration keys
have the names that transformers gives them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.store import Location, fingerprint

if TYPE_CHECKING:
    from keblm_ray.model.pooling import SentenceModules

Pooling = Literal["first", "mean", "published"]
"""A text's vector is its first token's, the mean of all its tokens', or what a sentence encoder's
own modules give where they do more than that."""
SUFFIXES = (".json", ".txt", ".model", ".safetensors", ".bin")
"""The files of a backbone end in one of these."""


@dataclass(frozen=True)
class Layout:
    """Tells the padding-free path where the parts of a model are. The defaults are BERT's."""

    layers: Callable[[Any], list[Any]] = attrgetter("encoder.layer")
    """It returns a base model's layer at each depth. The other names start at such a layer."""
    activation: str = "intermediate.intermediate_act_fn"
    adapters: str = "output"
    """`adapters` keeps a layer's adapters and its fusion in this module."""


@dataclass(frozen=True)
class BertLayout(Layout):
    """Adds the parts of a layer in which a norm follows each block."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    output: str = "output.dense"
    drops_attention_output: bool = True
    drops_output: bool = True
    """If set, dropout follows the feed-forward block."""
    embedding_projection: str | None = None
    """This module of the base model widens embeddings that are narrower than the layers."""


@dataclass(frozen=True)
class Architecture:
    masked_lm_head: tuple[str, ...] = ()
    """These modules turn hidden states into logits. Without them, a model takes no adapters."""
    pretraining_heads: tuple[str, str, str] | None = None
    """Joint pretraining needs the masked-LM head, the pooler's matrix and the pairs' classifier."""
    layout: Layout | None = None
    """Without a layout, a model goes through the library's padded forward pass."""
    positions_follow_padding: bool = False
    """RoBERTa and its relatives count positions from just after the padding id."""
    last_module: str = "output.LayerNorm"
    """A layer's adapters share this norm, or else follow this block."""
    inner_width: str = "intermediate_size"
    """This key of the configuration holds the width inside a feed-forward block."""
    is_gated: bool = False
    """A gated feed-forward block has three matrices, where others have two."""


def _albert_layers(base: Any) -> list[Any]:
    """Returns the layer at each depth. ALBERT shares layers, with their adapters, among depths."""
    depths, groups = base.config.num_hidden_layers, base.encoder.albert_layer_groups
    group_at = [groups[depth * len(groups) // depths] for depth in range(depths)]
    return [layer for group in group_at for layer in group.albert_layers]


_ALBERT = BertLayout(
    layers=_albert_layers,
    query="attention.query",
    key="attention.key",
    value="attention.value",
    attention_output="attention.dense",
    attention_norm="attention.LayerNorm",
    intermediate="ffn",
    activation="activation",
    output="ffn_output",
    adapters="output_adapters",
    drops_output=False,
    embedding_projection="encoder.embedding_hidden_mapping_in",
)
_DISTILBERT = BertLayout(
    layers=attrgetter("transformer.layer"),
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    intermediate="ffn.lin1",
    activation="ffn.activation",
    output="ffn.lin2",
    adapters="output_adapters",
    drops_attention_output=False,
)
_ROBERTA = Architecture(("lm_head",), layout=BertLayout(), positions_follow_padding=True)
_LIKE_ROBERTA = "camembert|data2vec-text|esm|ibert|longformer|luke|mpnet|xmod|.*roberta.*"

ARCHITECTURES = {
    "albert": Architecture(
        ("predictions",),
        ("predictions", "albert.pooler", "sop_classifier"),
        _ALBERT,
        last_module="full_layer_layer_norm",
    ),
    "bert": Architecture(
        ("cls",), ("cls.predictions", "bert.pooler.dense", "cls.seq_relationship"), BertLayout()
    ),
    "deberta-v2": Architecture(("cls",)),
    "distilbert": Architecture(
        ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        layout=_DISTILBERT,
        last_module="output_layer_norm",
        inner_width="hidden_dim",
    ),
    "electra": Architecture(
        ("generator_predictions", "generator_lm_head"),
        layout=BertLayout(embedding_projection="embeddings_project"),
    ),
    "modernbert": Architecture(
        ("head", "decoder"),
        layout=Layout(attrgetter("layers"), activation="mlp.act", adapters="output_adapters"),
        last_module="mlp",
        is_gated=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
"""These take adapters. MPNet does not: `adapters` lacks it, and FlashAttention cannot add its
pairwise bias."""


def architecture_of(config: Any) -> Architecture:
    """Describes any encoder. One that is not listed can be used and fine-tuned without adapters."""
    name = config.model_type
    if name not in ARCHITECTURES:
        return Architecture(positions_follow_padding=bool(re.fullmatch(_LIKE_ROBERTA, name)))
    known = ARCHITECTURES[name]
    positions = getattr(config, "position_embedding_type", "absolute")
    if known.layout and (positions != "absolute" or config.is_decoder):
        return replace(known, layout=None)
    return known


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if architecture_of(config).positions_follow_padding else 0


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    """A feed-forward block is this wide inside. A gate counts as half as much again."""
    vocabulary: int

    @property
    def layer_weights(self) -> int:
        """Counts the weights of the layers' matrices, at every depth."""
        return self.layers * self.width * (4 * self.width + 2 * self.inner)


@dataclass(frozen=True)
class ModelConfig:
    """Holds all that it takes to build a backbone from its weights, without transformers."""

    weights_file: str
    weight_names: tuple[str, ...]
    """transformers takes these weights from that file, which may hold others."""
    activation: str
    layer_norm_eps: float
    # The other fields are named as in transformers' configuration.
    model_type: str
    num_hidden_layers: int
    num_attention_heads: int
    pad_token_id: int | None
    is_decoder: bool
    global_attn_every_n_layers: int | None
    local_attention: int | None
    global_rope_theta: float | None
    local_rope_theta: float | None


@dataclass(frozen=True)
class Backbone:
    """Describes a commit on the Hugging Face Hub, or a folder, whose `revision` is None."""

    name: str
    """A folder goes by its absolute path."""
    revision: str | None
    fingerprint: str
    """It follows the weights, the configuration and the tokenizer, wherever they are kept."""
    model_type: str
    architecture: Architecture
    shape: Shape
    has_head: bool
    """It is true if the backbone was published with its masked-LM head."""
    tokenizer: Tokenizer
    config: ModelConfig | None = None
    """It is None if only transformers can load the backbone."""
    copy: Location | None = None
    """A cluster's workers load a backbone from here, if it is a folder on the driver."""
    stated_pooling: Pooling | None = None
    """It is the pooling of `modules`."""
    modules: "SentenceModules | None" = None
    """A sentence encoder has these. They are looked up only where vectors are wanted."""

    def with_modules(self, modules: "SentenceModules | None") -> Self:
        """Adds a sentence encoder's modules, which are in the fingerprint if cosines change."""
        if modules is None:
            return self
        identity = self.fingerprint
        if modules.pooling == "published":
            identity = fingerprint(identity, modules.fingerprint)
        return replace(self, fingerprint=identity, stated_pooling=modules.pooling, modules=modules)

    @property
    def public_name(self) -> str:
        """Leaves out the path to a folder, which means nothing to those who get the model."""
        return self.name if self.revision else Path(self.name).name

    @property
    def is_copied(self) -> bool:
        return self.copy is not None and (self.copy / "copy.json").exists()


def folder_fingerprint(folder: Path) -> str:
    files = sorted(file for file in folder.iterdir() if file.suffix in SUFFIXES and file.is_file())
    return fingerprint({file.name: Location.of(file).digest() for file in files})
