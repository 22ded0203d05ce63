"""What a model folder says about itself, and how one replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from pydantic import BaseModel, Field, JsonValue

from keblm_ray.model.backbone import Pooling
from keblm_ray.store import Location, Record

ENTRIES = (
    *("manifest.json", "README.md", "adapters", "fusion", "heads", "tokenizer", "backbone"),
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

    def is_in(self, model: Location) -> bool:
        _draft_of(model).delete()  # A killed driver may have left one.
        return Manifest.find(model / "manifest.json") == self


@contextmanager
def replacing(model: Location, manifest: Manifest) -> Iterator[Location]:
    """A folder to fill. An earlier model stays until it is full, and then its files are moved in.

    The manifest goes first and comes last, so a folder that has one is whole.
    """
    draft = _draft_of(model)
    yield draft
    manifest.write(draft / "manifest.json")
    for entry in ENTRIES:
        (model / entry).delete()
    for name in sorted(draft.files(), key=lambda name: name == "manifest.json"):
        (draft / name).move_to(model / name)
    draft.delete()


def _draft_of(model: Location) -> Location:
    return model.parent / f"{model.name}.next"
