"""A backbone comes from a stranger, so its files may describe it, but may not choose any code.

In transformers before 5.3, every key of a `config.json` becomes an attribute, and some attributes
name code to fetch and run, even without `trust_remote_code` (CVE-2026-4372).
"""

from typing import Any

from transformers import AutoConfig, PretrainedConfig, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name
from transformers.utils import find_adapter_config_file, is_peft_available

from keblm_ray.errors import InputError
from keblm_ray.model.hub import is_local_only

UNDECLARED_KEYS = {"conv_act", "norm_rel_ebd"}
"""DeBERTa reads these texts, which its configuration's class does not have."""


def load_config(name: str, revision: str | None) -> PretrainedConfig:
    """With only the keys that its class has, and further numbers, which cannot name anything."""
    options = hub_options(name, revision)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    if getattr(config, "quantization_config", None):
        raise InputError(f"backbone: {name} is quantized. Use the model that it was made from.")
    if is_peft_available() and find_adapter_config_file(name, **options):
        raise InputError(f"backbone: {name} has an adapter_config.json, which peft would follow.")
    known = vars(type(config)()).keys() | UNDECLARED_KEYS
    for key, value in list(vars(config).items()):
        if key not in known and not isinstance(value, int | float):
            delattr(config, key)
    config._attn_implementation = None  # The class has this one, but it can name a kernel's code.
    return config


def check_tokenizer_class(stated: str | None) -> None:
    """transformers would take any of its names, even `AutoModel`, and call `from_pretrained`."""
    if stated is None:
        return
    kind = tokenizer_class_from_name(f"{stated.removesuffix('Fast')}Fast")
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedTokenizerFast)):
        raise ValueError(f"Its tokenizer_class, {stated}, is no fast tokenizer.")


def hub_options(name: str, revision: str | None) -> dict[str, Any]:
    return {"revision": revision, "local_files_only": is_local_only(name)}
