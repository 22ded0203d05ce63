"""Writes the exported folder, for transformers, sentence-transformers and ONNX Runtime."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from tokenizers import pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from keblm_ray.errors import InputError
from keblm_ray.export import onnx_graph
from keblm_ray.export.transformers_model import CLASS_SUFFIXES, auto_class, to_transformers
from keblm_ray.model.batch import Batch
from keblm_ray.model.fused import FusedModel
from keblm_ray.model.huggingface import load_tokenizer
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.manifest import SEAL_START
from keblm_ray.model.pooling import SentenceModules, modules_for
from keblm_ray.model.sentence_files import write_modules
from keblm_ray.store import Location
from keblm_ray.tasks.tagging import MARGIN

MODELLING_FILE = "modeling_keblm.py"
SPANS_FILE, PIPELINE_FILE = "spans_keblm.py", "pipeline_keblm.py"
TRACED = ["renal cyst", "a fever"], ["a cyst of the kidney", "cough"]
CHECKED = (
    ["an abnormal gait", "pain", "small hands and feet " * 40],
    ["a limp", "no ache at all", "x"],
)
"""Each holds the first and the second texts of pairs. The check has other shapes than the trace."""
TOLERANCE = 0.01
"""Rounding is far below this, and a wrong weight far above."""
USE = re.compile(r"^## Use\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Head:
    task: str
    labels: list[str]
    max_length: int
    span_correction: bool = False


def export(
    saved: SavedModel, fused: FusedModel, head: Head | None, out: Location, int8: bool
) -> None:
    """Writes the folder. Nothing reaches `out` unless the graph gives the model's own answers."""
    task, backbone = head.task if head else None, saved.backbone
    model = to_transformers(fused, task, head.labels if head else [])
    tokenizer = load_tokenizer(backbone.name, backbone.revision)
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    tokenizer.model_input_names = list(onnx_graph.INPUTS[: 3 if has_segments else 2])
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.init_kwargs["split_special_tokens"] = True  # "[SEP]" in a user's text is text.
    tokenizer.split_special_tokens = True
    if head and task == "pairs":
        tokenizer.model_max_length = min(head.max_length, tokenizer.model_max_length)
    modules = None if head else modules_for(saved.pooling, backbone.modules)
    if modules and modules.max_length:
        tokenizer.model_max_length = modules.max_length
    if head and task == "tagging":
        _read_words_as_in_training(tokenizer)
        window = backbone.tokenizer.free_tokens(head.max_length, parts=1)
        model.config.tagging = {"window": window, "margin": int(window * MARGIN)}
        model.config.tagging["span_correction"] = head.span_correction
        model.config.tagging["has_token_types"] = has_segments
        pipeline = {"impl": "pipeline_keblm.SpanPipeline", "pt": [auto_class(task).__name__]}
        model.config.custom_pipelines = {"spans": pipeline}

    out = out.as_private_as([saved.folder]) if saved.folder else out
    with out.writing_folder() as folder, _write_faults_as_os_errors():
        tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
        if fused.adapters:
            _add_modelling_file(model, task, folder)
        if task == "tagging":
            _add_span_pipeline(folder)
        if modules:
            write_modules(modules, backbone, Location.of(folder))
        outputs = onnx_graph.Outputs(model, modules)
        onnx_graph.write_graph(outputs, _padded(tokenizer, *TRACED), folder)
        firsts = [modules.prompt + text for text in CHECKED[0]] if modules else CHECKED[0]
        _check_graph(fused, task, modules, _padded(tokenizer, firsts, CHECKED[1]), folder)
        if int8:
            onnx_graph.write_int8(folder, _arrays(_padded(tokenizer, onnx_graph.SAMPLE)))
        (folder / "README.md").write_text(_card(saved, task, modules, int8), "utf-8")


@contextmanager
def _write_faults_as_os_errors() -> Iterator[None]:
    """Rust's libraries report a full disk by errors of their own, and tokenizers by a bare one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not (found := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


def _add_span_pipeline(folder: Path) -> None:
    """Writes the code that finds spans, with our own code for words and blocks inside it."""
    package = files(__package__)
    parts = (
        files("keblm_ray.linking").joinpath("segmentation.py").read_text("utf-8").split("\n\n\n")
    )
    # Only sentences need sentencex, and transformers refuses a file that imports what is missing.
    needed = "\n\n\n".join(part for part in parts if not re.match(r"def \w*sentence", part))
    needed = needed.replace("import sentencex\n", "")
    source = package.joinpath(SPANS_FILE).read_text("utf-8")
    source = re.sub(r"(?m)^from keblm_ray\..*\n", lambda _: needed, source)
    (folder / SPANS_FILE).write_text(source, "utf-8")
    (folder / PIPELINE_FILE).write_bytes(package.joinpath(PIPELINE_FILE).read_bytes())


def _add_modelling_file(model: Any, task: str | None, folder: Path) -> None:
    architecture = type(model.config).__name__.removesuffix("Config")
    source = files(__package__).joinpath(MODELLING_FILE).read_text("utf-8")
    source = source.replace("transformers.Bert", f"transformers.{architecture}")
    (folder / MODELLING_FILE).write_text(source, "utf-8")
    classes = {"AutoConfig": "FusedConfig"}
    classes |= {auto_class(key).__name__: f"Fused{CLASS_SUFFIXES[key]}" for key in (None, task)}
    config = json.loads((folder / "config.json").read_bytes())
    config["model_type"], config["architectures"] = "keblm", [f"Fused{CLASS_SUFFIXES[task]}"]
    config["auto_map"] = {auto: f"modeling_keblm.{name}" for auto, name in classes.items()}
    _write_json(folder / "config.json", config)


def _padded(tokenizer: Any, *texts: list[str]) -> dict[str, Tensor]:
    """Tokenizes with padding. Two lists are the first and the second texts of pairs."""
    encoded = tokenizer(
        *texts, padding=True, truncation=True, padding_side="right", return_tensors="pt"
    )
    return {name: encoded[name] for name in tokenizer.model_input_names}


def _arrays(sample: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in sample.items()}


def _check_graph(
    fused: FusedModel,
    task: str | None,
    modules: SentenceModules | None,
    sample: dict[str, Tensor],
    folder: Path,
) -> None:
    arrays = _arrays(sample)
    theirs = onnx_graph.open_graph(folder / onnx_graph.FLOAT32).run(None, arrays)

    is_real = arrays["attention_mask"].astype(bool)
    batch = Batch.of_all_tokens(arrays["input_ids"][is_real], is_real.sum(1))
    if "token_type_ids" in arrays:
        batch = replace(batch, segments=arrays["token_type_ids"][is_real])
    if task == "pairs":
        batch = batch.first_tokens(batch.lengths)
    else:
        theirs[0] = theirs[0][is_real]
    with torch.no_grad():
        hidden = fused(batch)
        ours = [fused.head(hidden) if task else hidden]
        if modules:
            pooled = modules.with_pooled_rows(batch)
            ours.append(modules.vectors(hidden[pooled.rows], pooled))
    pairs = zip(theirs, ours, strict=True)
    if not all(np.allclose(a, b.cpu().numpy(), TOLERANCE, TOLERANCE) for a, b in pairs):
        kind = fused.backbone.model_type
        raise InputError(f"This {kind} model cannot be exported: its answers would change.")


def _write_json(file: Path, content: object) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content, indent=2) + "\n")


def _card(saved: SavedModel, task: str | None, modules: SentenceModules | None, int8: bool) -> str:
    """Returns the model's own card, with its scores, terms and edits, and new lines to load it."""
    cards = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True)
    # A stranger's prompt becomes a literal, which can close neither its string nor its block.
    cards.filters["literal"] = lambda text: repr(text).replace("`", r"\x60")
    template = cards.from_string(files(__package__).joinpath("use.md").read_text("utf-8"))
    parts = {"is_fused": bool(saved.adapters), "finder": saved.manifest.finder, "modules": modules}
    use = template.render(task=task, int8=int8, **parts)

    card = ""
    if saved.folder and (saved / "README.md").exists():
        card = (saved / "README.md").read_bytes().decode(errors="replace").replace("\r\n", "\n")
    card = card.partition(SEAL_START)[0].replace("library_name: adapter-transformers\n", "")
    before, *after = USE.split(card, maxsplit=1)
    return "\n\n".join(part.strip() for part in (before, use, *after) if part.strip()) + "\n"


def _read_words_as_in_training(tokenizer: PreTrainedTokenizerFast) -> None:
    """Puts a space before each word, as training did, for those who use the tokenizer as it is.

    A tokenizer of bytes, such as RoBERTa's or ModernBERT's, would read a text's first word as the
    rest of another. ModernBERT's would also begin each span at the space before it.
    """
    backend = tokenizer.backend_tokenizer
    if not isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        return
    backend.pre_tokenizer.add_prefix_space = True
    tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
    if isinstance(backend.post_processor, processors.TemplateProcessing):
        trimming = processors.ByteLevel(trim_offsets=True)
        backend.post_processor = processors.Sequence([trimming, backend.post_processor])
