"""Reads a backbone through transformers and `adapters`, as backbones are really published.

Importing those takes several times as long as all else in a short command, so this module is
imported only where it is needed.

A backbone comes from a stranger, so its files may describe it, but may not choose any code. In
transformers before 5.3, every key of a `config.json` becomes an attribute, and some attributes
name code to fetch and run, even without `trust_remote_code` (CVE-2026-4372).
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import adapters
import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import (
    get_tokenizer_config,
    tokenizer_class_from_name,
)
from transformers.utils import find_adapter_config_file, is_peft_available

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import (
    ARCHITECTURES,
    Backbone,
    Shape,
    architecture_of,
    first_position,
    folder_fingerprint,
)
from keblm_ray.model.hub import is_local_only, local_folder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.model.weights import config_of

# For a hub model without safetensors, transformers 4.57 otherwise asks a hub service to convert it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")

UNDECLARED_KEYS = {"conv_act", "norm_rel_ebd"}
"""DeBERTa reads these keys, though its configuration's class does not have them."""


def inspect_backbone(name: str, revision: str | None = None, any_encoder: bool = False) -> Backbone:
    """Downloads a backbone if need be, checks that all of it loads, and describes it.

    `any_encoder` also admits the architectures that take no adapters.
    """
    try:
        config = load_config(name, revision)
    except InputError:
        raise
    except Exception as error:  # A configuration's wrong value raises whatever it meets.
        raise InputError(
            f"backbone: {name} is neither a model folder nor a model that the Hugging Face Hub "
            f"serves to this machine. {_first_line(error)}"
        ) from None
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_masked_lm and not config.is_encoder_decoder
    if config.model_type not in ARCHITECTURES and not (any_encoder and is_encoder):
        raise InputError(
            f"backbone: {name} is a {config.model_type} model. "
            f"The supported encoders are {', '.join(ARCHITECTURES)}."
        )
    revision = None if Path(name).is_dir() else config._commit_hash

    try:
        tokenizer = load_tokenizer(name, revision)
        definition = tokenizer.backend_tokenizer.to_str()
    except Exception as error:
        raise InputError(
            f"backbone: {name} has no fast tokenizer that loads. It needs a tokenizer.json, or the "
            f"vocabulary files that transformers makes one from. {_first_line(error)}"
        ) from None
    try:
        model, missing = _from_pretrained(transformers.AutoModelForMaskedLM, name, revision)
    except Exception as error:  # A damaged file raises whatever its parser does.
        raise InputError(f"backbone: {name} does not load. {_first_line(error)}") from None
    if lacking := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise InputError(f"backbone: {name} lacks {len(lacking)} weights, such as {lacking[0]}.")
    if tokenizer.mask_token_id is None or len(tokenizer) > config.vocab_size:
        raise InputError(
            f"backbone: the tokenizer of {name} needs a mask token, and at most the model's "
            f"{config.vocab_size:,} tokens. It has {len(tokenizer):,}."
        )

    architecture, special = architecture_of(config), tuple(tokenizer.all_special_ids)
    inner, limit = getattr(config, architecture.inner_width), tokenizer.model_max_length
    inner = 3 * inner // 2 if architecture.is_gated else inner
    folder = local_folder(name, revision) if architecture.layout else None
    return Backbone(
        name=name,
        revision=revision,
        fingerprint=revision or folder_fingerprint(Path(name)),
        model_type=config.model_type,
        architecture=architecture,
        shape=Shape(config.num_hidden_layers, config.hidden_size, inner, config.vocab_size),
        has_head=not any(key.endswith("weight") for key in missing),
        tokenizer=Tokenizer(definition, len(tokenizer), tokenizer.mask_token_id, special, limit),
        config=config_of(model, folder) if folder else None,
    )


def load_masked_lm(backbone: Backbone) -> PreTrainedModel:
    """Returns the frozen backbone with its masked-LM head, ready to take adapters.

    `AutoAdapterModel` would be shorter, but in adapters 1.3 it loses the head's output bias.
    """
    model = _load_as(transformers.AutoModelForMaskedLM, backbone)
    if backbone.architecture.masked_lm_head:
        unbiased = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and module.bias is None
        ]
        adapters.init(model)
        for name in unbiased:  # adapters 1.3 gives ModernBERT's attention a random bias.
            model.get_submodule(name).bias = None
    return model.requires_grad_(False)


def load_for_pretraining(backbone: Backbone, new_tokens: dict[str, str]) -> PreTrainedModel:
    """Returns the backbone with both of its pretraining heads, and with further tokens.

    `new_tokens` maps each token's meaning in words to the token. A new token starts as the mean of
    those words' embeddings, and as the least likely prediction.
    """
    model, tokenizer = _load_as(transformers.AutoModelForPreTraining, backbone), backbone.tokenizer
    ids = tokenizer.ids_once_added(tuple(new_tokens.values()))
    least_likely = model.get_output_embeddings().bias.min().item()
    if max(ids, default=0) >= backbone.shape.vocabulary:
        model.resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    embeddings, bias = model.get_input_embeddings().weight, model.get_output_embeddings().bias
    with torch.no_grad():
        for id, words in zip(ids, tokenizer.pieces(list(new_tokens)), strict=True):
            if id >= tokenizer.size:  # The backbone may come from an earlier joint run.
                embeddings[id] = embeddings[words or [tokenizer.mask_id]].mean(0)
                bias[id] = least_likely
    return model


def load_config(name: str, revision: str | None) -> PretrainedConfig:
    """Returns a configuration with only its class's keys, and numbers, which cannot name code."""
    options = _hub_options(name, revision)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    if getattr(config, "quantization_config", None):
        raise InputError(f"backbone: {name} is quantized. Use the model that it was made from.")
    if is_peft_available() and find_adapter_config_file(name, **options):
        raise InputError(f"backbone: {name} has an adapter_config.json, which peft would follow.")
    if config.model_type == "modernbert":
        _translate_modernbert_keys(config, name)
    known = vars(type(config)()).keys() | UNDECLARED_KEYS
    for key, value in list(vars(config).items()):
        if key not in known and not isinstance(value, int | float):
            delattr(config, key)
    config._attn_implementation = None  # The class has this one, but it can name a kernel's code.
    return config


def load_tokenizer(name: str, revision: str | None) -> PreTrainedTokenizerFast:
    """Returns a backbone's tokenizer, with the two settings that older checkpoints leave out."""
    config, options = load_config(name, revision), _hub_options(name, revision)
    stated = get_tokenizer_config(name, **options)
    class_name = stated.get("tokenizer_class") or config.tokenizer_class
    # transformers 5 has renamed the plain fast tokenizer, and the key that lists further tokens.
    if isinstance(further := stated.get("extra_special_tokens"), list):
        options |= {"extra_special_tokens": {}, "additional_special_tokens": further}
    if class_name == "TokenizersBackend":
        with _without_warnings():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(name, **options)
        return _with_limit(tokenizer, config)
    if class_name:
        _check_tokenizer_class(class_name)
    options |= {"config": config, "trust_remote_code": False}
    load = partial(transformers.AutoTokenizer.from_pretrained, name, **options)
    tokenizer = load()
    # BERT's tokenizer lower-cases unless told otherwise, which is wrong for a cased vocabulary
    # that comes as a bare vocab.txt.
    is_stated = "do_lower_case" in stated
    if getattr(tokenizer, "do_lower_case", False) and not is_stated and _is_cased(tokenizer):
        tokenizer = load(do_lower_case=False)
    return _with_limit(tokenizer, config)


def _with_limit(
    tokenizer: PreTrainedTokenizerFast, config: PretrainedConfig
) -> PreTrainedTokenizerFast:
    tokenizer.model_max_length = config.max_position_embeddings - first_position(config)
    return tokenizer


def _load_as(auto_class: Any, backbone: Backbone) -> PreTrainedModel:
    if backbone.copy and backbone.is_copied:
        with backbone.copy.downloaded() as folder:
            return _from_pretrained(auto_class, str(folder), None)[0]
    return _from_pretrained(auto_class, backbone.name, backbone.revision)[0]


def _from_pretrained(
    auto_class: Any, name: str, revision: str | None
) -> tuple[PreTrainedModel, list[str]]:
    """Returns the model, and the names of the weights that its files lack."""
    with torch.random.fork_rng(devices=[]), _without_warnings():
        torch.default_generator.manual_seed(0)  # A missing head starts alike in every stage.
        model, report = auto_class.from_pretrained(
            name,
            config=load_config(name, revision),
            trust_remote_code=False,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            **_hub_options(name, revision),
        )
    if Path(name).is_dir():  # `adapters` would store the whole path with the weights.
        model.config.name_or_path = Path(name).name
    return model, report["missing_keys"]


def _translate_modernbert_keys(config: PretrainedConfig, name: str) -> None:
    """Reads the keys under which transformers 5 stores positions, which 4.57 would pass over."""
    stated = getattr(config, "rope_parameters", None) or {}
    is_scaled = any(rope.get("rope_type", "default") != "default" for rope in stated.values())
    if is_scaled or getattr(config, "rope_scaling", None):
        raise InputError(f"backbone: {name} scales its rotary positions, which is not supported.")
    for kind, key in [("full", "global_rope_theta"), ("sliding", "local_rope_theta")]:
        if theta := stated.get(f"{kind}_attention", {}).get("rope_theta"):
            setattr(config, key, float(theta))
    if kinds := getattr(config, "layer_types", None):
        is_global = [kind == "full_attention" for kind in kinds]
        config.global_attn_every_n_layers = every = [*is_global, True].index(True, 1)
        if is_global != [depth % every == 0 for depth in range(len(kinds))]:
            raise InputError(f"backbone: {name} has its layers of full attention at odd depths.")


def _check_tokenizer_class(name: str) -> None:
    # transformers would take any of its names, even `AutoModel`, and call `from_pretrained`.
    found = tokenizer_class_from_name(f"{name.removesuffix('Fast')}Fast")
    if not (isinstance(found, type) and issubclass(found, PreTrainedTokenizerFast)):
        raise ValueError(f"Its tokenizer_class, {name}, is no fast tokenizer.")


def _hub_options(name: str, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "local_files_only": is_local_only(name)}


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Keeps transformers from listing unused and missing weights, which we check ourselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _is_cased(tokenizer: PreTrainedTokenizerFast) -> bool:
    words = [word for word in tokenizer.get_vocab() if word.isalpha()]
    return sum(word != word.lower() for word in words) > 0.01 * len(words)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
