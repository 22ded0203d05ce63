"""What a model folder says about itself, and how one replaces another."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version

from pydantic import BaseModel, Field, JsonValue

from keblm_ray.model.backbone import Pooling
from keblm_ray.store import Location, Record
from keblm_ray.store.checksums import Checksums, checksums_of, damaged, is_cut_short

log = logging.getLogger(__name__)

TASK_HEAD = "heads/task.safetensors"
ENTRIES = (
    *("manifest.json", "adapters", "fusion", "heads", "tokenizer", "backbone"),
    *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "spiece.model"),
)


class SourceEntry(BaseModel):
    format: str
    path: str
    """Its last part only."""
    files: int
    fingerprint: str
    """Of the files' content and the format's settings."""
    licence: str | None = None


class AdapterEntry(BaseModel):
    objective: str
    sources: list[str]


class JointEntry(BaseModel):
    text: list[str]
    knowledge: list[str]
    tokens: dict[str, str]
    """Each relation's token."""


class TaskEntry(BaseModel):
    task: str
    labels: list[str]
    """The classes of `pairs`, or the span types of `tagging`, in the order of the head's rows."""
    settings: dict[str, JsonValue]
    """Those that its answers depend on."""
    training: dict[str, JsonValue] = Field({})
    """Those that it was fine-tuned with."""


class Manifest(Record):
    format: int = 1
    """It is 2 only with mean pooling, which the first release would ignore."""
    fingerprint: str
    keblm_ray: str = Field(default_factory=lambda: version("keblm-ray"))
    backbone: str
    revision: str | None
    """The backbone's commit on the hub, or None if the backbone is in `backbone/`."""
    adapters: dict[str, AdapterEntry] = Field({})
    joint: JointEntry | None = None
    """The folder is then itself a Hugging Face model, and `backbone` is what it started from."""
    pooling: Pooling = "first"
    """Of the vectors that pretraining shaped."""
    sources: dict[str, SourceEntry] = Field({})
    recipe: dict[str, JsonValue] = Field({})
    """Of its pretraining, without the keys that only spread the work."""
    finetuned: TaskEntry | None = None
    trained: str | None = None
    """Tells apart two trainings by the same settings, which on a GPU give other weights."""
    checksums: Checksums = Field({})
    """Of every file but this one and the card."""

    def is_in(self, model: Location) -> bool:
        """And whole."""
        _draft_of(model).delete()  # A killed driver may have left one.
        stored = Manifest.find_whole(model / "manifest.json")
        if stored != self.model_copy(update={"checksums": stored.checksums if stored else {}}):
            return False
        if file := stored.damaged_file(model):
            log.warning(f"{file} is missing or damaged, so the model is put together again.")
        return file is None

    def damaged_file(self, model: Location) -> Location | None:
        if self.checksums:
            return next((model / name for name in damaged(model, self.checksums)), None)
        own = [name for name in model.files() if name.partition("/")[0] in ENTRIES]
        for name in (name for name in self._needed_files() if name not in own):
            return model / name
        return next(filter(is_cut_short, (model / name for name in own)), None)

    def _needed_files(self) -> Iterator[str]:
        yield from weight_files(self.adapters)
        yield from (f"adapters/{name}/adapter_config.json" for name in self.adapters)
        if self.adapters:
            yield "fusion/adapter_fusion_config.json"
        if self.finetuned and self.finetuned.labels:
            yield TASK_HEAD


def weight_files(adapters: Collection[str]) -> Iterator[str]:
    """Of these adapters and of their fusion, in a model's folder."""
    yield from (f"adapters/{name}/adapter.safetensors" for name in adapters)
    if adapters:
        yield "fusion/model_adapter_fusion.safetensors"


@contextmanager
def replacing(model: Location, manifest: Manifest) -> Iterator[Location]:
    """A folder to fill. An earlier model stays until it is full, and then its files are moved in.

    The manifest goes first and comes last, so a folder that has one is whole.
    """
    draft = _draft_of(model)
    yield draft
    checksums = checksums_of(draft, draft.files())
    manifest.model_copy(update={"checksums": checksums}).write(draft / "manifest.json")
    for entry in ENTRIES:
        (model / entry).delete()
    for name in sorted(draft.files(), key=lambda name: name == "manifest.json"):
        (draft / name).move_to(model / name)
    draft.delete()


def _draft_of(model: Location) -> Location:
    return model.parent / f"{model.name}.next"
