"""Reads and writes the files in which sentence-transformers describes an encoder's modules.

Those files name Python classes. The names are only compared with those that we know, and nothing is
ever imported by them.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from keblm_ray.errors import InputError, printable
from keblm_ray.model import hub
from keblm_ray.model.backbone import Backbone
from keblm_ray.model.pooling import ACTIVATIONS, Mode, SentenceModules, VectorLayer
from keblm_ray.store import Location

LIST_FILE, POOLING_FOLDER = "modules.json", "1_Pooling"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
)
"""The first one that is there counts. Only the library's first releases wrote the others."""
MODE_FLAGS: dict[Mode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Older versions write a flag for each mode, and join the modes in this order."""
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
"""With any other value, the module would not give the backbone's last hidden states."""
ARGUMENT_KEYS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"),
)
HARMLESS_ARGUMENTS = {
    *("model_max_length", "trust_remote_code", "add_pooling_layer", "attn_implementation"),
    *("dtype", "torch_dtype", "use_fast"),
}

ReadFile = Callable[[str], bytes | None]
"""It returns one of an encoder's files by its relative path, or None if there is no such file."""


class _Entry(BaseModel):
    type: str
    path: str = Field(pattern=r"^(\w[\w.-]*)?$")

    @property
    def kind(self) -> str | None:
        """Returns the name of the class, if it is the library's own. Its module has often moved."""
        return (
            self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else None
        )


class _ModelConfig(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = Field({})
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    similarity_fn_name: str | None = None


class _UnsupportedError(Exception):
    """Says what a module does that we cannot."""


def with_published_modules(backbone: Backbone) -> Backbone:
    """Adds the modules that a backbone was published with, unless it has them or there are none."""
    if backbone.modules:
        return backbone
    return backbone.with_modules(_Reader.of(backbone.name, backbone.revision).modules(backbone))


def with_stored_modules(backbone: Backbone, folder: Location) -> Backbone:
    """Adds the modules that `write_modules` has stored in `folder`, if it has."""

    def read(name: str) -> bytes | None:
        return (folder / name).read_bytes() if (folder / name).is_file() else None

    return backbone.with_modules(_Reader(str(folder), read).modules(backbone))


def check_module_list(name: str) -> None:
    """Refuses a model that has no usable backbone by one of its modules, if that is the cause."""
    if "://" not in name and (file := hub.find_file(name, LIST_FILE)):
        _Reader(name, lambda _: file.read_bytes()).entries()


def pooling_modes(backbone: Backbone) -> tuple[Mode, ...] | None:
    """Returns the modes that a backbone's `1_Pooling` states, whatever other modules it has."""
    reader = _Reader.of(backbone.name, backbone.revision)
    with reader.naming(file := f"{POOLING_FOLDER}/config.json"):
        return None if (config := reader.json(file)) is None else _modes(config)


def write_modules(modules: SentenceModules, backbone: Backbone, folder: Location) -> None:
    """Writes the library's oldest format that can say it all, which the most versions read."""
    files: dict[str, Any] = {f"{POOLING_FOLDER}/config.json": _pooling_config(modules, backbone)}
    listed = [("", "Transformer"), (POOLING_FOLDER, "Pooling")]
    for layer in modules.layers:
        listed.append((path := f"{len(listed)}_{layer.kind}", layer.kind))
        if layer.weights:
            (folder / f"{path}/model.safetensors").write_bytes(layer.weights)
            files[f"{path}/config.json"] = _layer_config(layer)
    files[LIST_FILE] = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(listed)
    ]
    files[TRANSFORMER_FILES[0]] = {
        "max_seq_length": modules.max_length or backbone.tokenizer.max_length,
        "do_lower_case": modules.lower_case,
    }
    files[MODEL_FILE] = _ModelConfig(
        prompts=dict(modules.prompts),
        default_prompt_name=modules.default_prompt,
        truncate_dim=modules.kept_width,
        similarity_fn_name=modules.similarity,
    ).model_dump(exclude_none=True)
    for name, content in files.items():
        (folder / name).write_bytes(f"{json.dumps(content, indent=2)}\n".encode())


class _Reader:
    """Reads the files of the encoder that messages call `name`."""

    def __init__(self, name: str, read: ReadFile) -> None:
        self.name, self.read = name, read

    @classmethod
    def of(cls, name: str, revision: str | None) -> "_Reader":
        return cls(name, partial(hub.read_file, name, revision))

    def modules(self, backbone: Backbone) -> SentenceModules | None:
        entries = self.entries()
        folder = entries[1].path if entries else POOLING_FOLDER
        with self.naming(file := f"{folder}/config.json", "Pooling"):
            if (config := self.json(file)) is None and not entries:
                return None
            pools_prompt = bool(config.get("include_prompt", True))
            modules = SentenceModules(_modes(config), pools_prompt=pools_prompt)
        if not entries:  # Someone has copied the backbone with only its pooling.
            return modules
        for entry in entries[2:]:
            with self.naming(entry.path, entry.kind):
                modules = replace(modules, layers=(*modules.layers, *self._layers(entry)))
                modules.width(backbone.shape.width)  # This fails if the shapes do not fit.
        return self._with_prompts(self._with_text_settings(modules, backbone), backbone)

    def entries(self) -> list[_Entry]:
        """Returns the list of modules, which is empty if the encoder has none."""
        with self.naming(LIST_FILE):
            if (listed := self.json(LIST_FILE)) is None:
                return []
            entries = [_Entry.model_validate(entry) for entry in listed]
            first, *_ = entries
        allowed = [("Transformer",), ("Pooling",), *[AFTER_POOLING] * len(entries)]
        for entry, kinds in zip(entries, allowed, strict=False):
            if entry.kind not in kinds:
                raise InputError(
                    f"{self.name} has the module {printable(entry.type)}, which is not supported"
                    f"{' in that place' if entry.kind in ('Pooling', *AFTER_POOLING) else ''}. "
                    "A sentence encoder may have a Transformer, then a Pooling, and then any of "
                    f"{', '.join(AFTER_POOLING)}."
                )
        if first.path:
            raise InputError(
                f"{self.name} has its module Transformer in {first.path}, as the first releases of "
                "sentence-transformers did. Load it with that library, and save it again."
            )
        if len(entries) == 1:
            raise InputError(f"{self.name} has no module Pooling after its Transformer.")
        return entries

    def json(self, file: str) -> Any:
        content = self.read(file)
        return None if content is None else json.loads(content)

    @contextmanager
    def naming(self, file: str, module: str | None = None) -> Iterator[None]:
        """Turns what goes wrong with a file, or with a module's folder, into a refusal."""
        try:
            yield
        except _UnsupportedError as error:
            raise InputError(
                f"{self.name} has a module {module} with {printable(str(error))}, in {file}, which "
                "is not supported."
            ) from None
        except (InputError, OSError):
            raise
        except Exception:  # A wrong value, or a damaged file of weights, raises whatever it meets.
            raise InputError(f"{file} of {self.name} is missing or damaged.") from None

    def _layers(self, entry: _Entry) -> Iterator[VectorLayer]:
        if entry.kind == "Dropout":
            return
        # Until version 6 a Normalize had no file, and so no cache knows that it lacks one.
        is_old = entry.kind == "Normalize" and entry.type.startswith(
            "sentence_transformers.models."
        )
        config = {} if is_old else self.json(f"{entry.path}/config.json")
        for key in ("module_input_name", "module_output_name"):
            if (config or {}).get(key) not in (None, "sentence_embedding"):
                raise _UnsupportedError(f"the {key} {config[key]}")
        if entry.kind == "Normalize":
            yield VectorLayer("Normalize")
        elif entry.kind == "LayerNorm":
            yield VectorLayer("LayerNorm", self._weights(entry.path))
        else:
            stated = config.get("activation_function", "torch.nn.Tanh")
            activation = re.sub(r"^torch\.nn\.(modules\.\w+\.)?", "", stated)
            if activation == stated or activation not in ACTIVATIONS:
                raise _UnsupportedError(f"the activation {stated}")
            has_residual = bool(config.get("use_residual"))
            yield VectorLayer("Dense", self._weights(entry.path), activation, has_residual)

    def _weights(self, folder: str) -> bytes:
        if content := self.read(f"{folder}/model.safetensors"):
            stored = safetensors.torch.load(content)
        else:
            stream = io.BytesIO(self.read(f"{folder}/pytorch_model.bin") or b"")
            stored = torch.load(stream, map_location="cpu", weights_only=True)
        return safetensors.torch.save({k: v.float().contiguous() for k, v in stored.items()})

    def _with_text_settings(self, modules: SentenceModules, backbone: Backbone) -> SentenceModules:
        """Adds what the module Transformer states: the limit on a text's tokens, and its case."""
        file = next(filter(self.read, TRANSFORMER_FILES), TRANSFORMER_FILES[0])
        with self.naming(file, "Transformer"):
            config = self.json(file) or {}
            for key, default in TRANSFORMER_DEFAULTS.items():
                if config.get(key, default) != default:
                    raise _UnsupportedError(f"the {key} {config[key]}")
            if config.get("tokenizer_name_or_path"):
                raise _UnsupportedError("a tokenizer_name_or_path")
            arguments = {k: v for key in ARGUMENT_KEYS for k, v in (config.get(key) or {}).items()}
            if unknown := sorted(arguments.keys() - HARMLESS_ARGUMENTS):
                raise _UnsupportedError(f"the argument {unknown[0]}")
            tokenizer_config = self.json("tokenizer_config.json") or {}
            if tokenizer_config.get("truncation_side") == "left":
                raise _UnsupportedError("a tokenizer that cuts a text's start")
            # Version 6 leaves the limit to the tokenizer.
            limit = arguments.get("model_max_length") or config.get("max_seq_length")
            limit = limit or tokenizer_config.get("model_max_length")
            tokenizer = backbone.tokenizer
            if limit and tokenizer.free_tokens(limit, parts=1) < 1:
                raise _UnsupportedError(f"the max_seq_length {limit}")
            max_length = int(limit) if limit and limit < tokenizer.max_length else None
            lower_case = bool(config.get("do_lower_case")) and not tokenizer.is_uncased
        return replace(modules, max_length=max_length, lower_case=lower_case)

    def _with_prompts(self, modules: SentenceModules, backbone: Backbone) -> SentenceModules:
        """Adds the settings of the whole encoder, which are mostly its prompts."""
        with self.naming(MODEL_FILE, "SentenceTransformer"):
            config = _ModelConfig.model_validate(self.json(MODEL_FILE) or {})
            if config.model_type != "SentenceTransformer":
                raise _UnsupportedError(f"the model_type {config.model_type}")
            modules = replace(
                modules,
                prompts=tuple((name, text or "") for name, text in config.prompts.items()),
                default_prompt=config.default_prompt_name,
                kept_width=config.truncate_dim,
                similarity=config.similarity_fn_name,
            )
            tokenizer = modules.tokenizer(backbone.tokenizer)
            if tokenizer.spells_special_token(modules.prompt):
                raise _UnsupportedError("a special token in its prompt")
        if modules.pools_prompt or not modules.prompt:
            return modules
        return replace(modules, skipped=1 + tokenizer.prompt_length)  # With the token in front.


def _modes(config: dict[str, Any]) -> tuple[Mode, ...]:
    flagged = [mode for mode, flag in MODE_FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes: Any = (stated,) if isinstance(stated, str) else tuple(stated)
    flags = (key for key in config if key.startswith("pooling_mode_") and config[key])
    for unknown in sorted({*modes, *flags} - {*get_args(Mode), *MODE_FLAGS.values()}):
        raise _UnsupportedError(f"the mode {unknown}")
    return modes


def _pooling_config(modules: SentenceModules, backbone: Backbone) -> dict[str, Any]:
    config: dict[str, Any] = {"word_embedding_dimension": backbone.shape.width}
    if modules.modes == tuple(mode for mode in MODE_FLAGS if mode in modules.modes):
        config[MODE_FLAGS["mean"]] = False  # Unless it is told, the library adds the mean.
        config |= {MODE_FLAGS[mode]: True for mode in modules.modes}
    else:
        config["pooling_mode"] = modules.modes
    return config if modules.pools_prompt else config | {"include_prompt": False}


def _layer_config(layer: VectorLayer) -> dict[str, Any]:
    weights = safetensors.torch.load(layer.weights)
    if layer.kind == "LayerNorm":
        return {"dimension": len(weights["norm.weight"])}
    outputs, inputs = weights["linear.weight"].shape
    config = {"in_features": inputs, "out_features": outputs, "bias": "linear.bias" in weights}
    residual = {"use_residual": True} if layer.has_residual else {}
    return config | {"activation_function": f"torch.nn.{layer.activation}"} | residual
