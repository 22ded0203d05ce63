"""Describes a model's folder, in a manifest for programs and in a card for people."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from operator import not_

import yaml
from pydantic import BaseModel, Field, JsonValue

from keblm_ray.errors import printable
from keblm_ray.model.backbone import Pooling
from keblm_ray.runs import migrate
from keblm_ray.store import Location, Record, fingerprint
from keblm_ray.store.record import Checksums, checksums_of, damaged_files

log = logging.getLogger(__name__)

MANIFEST, CARD, TASK_HEAD = "manifest.json", "README.md", "heads/task.safetensors"
MODULES = "modules"
"""A model that started from a sentence encoder keeps that encoder's modules in this folder."""
ENTRIES = (
    *(MANIFEST, MODULES, "adapters", "fusion", "heads", "tokenizer", "backbone"),
    *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "spiece.model"),
)
"""A new model replaces these in the folder. Any other file is the user's."""
SEAL_START = "\n<!-- By this, keblm-ray tells whether you have edited the card: "
SEAL = SEAL_START + "{} -->\n"


class SourceEntry(BaseModel):
    """Describes a source of pretraining, by its path's last part, its content and its settings."""

    format: str
    path: str
    files: int
    fingerprint: str
    licence: str | None = None


class AdapterEntry(BaseModel):
    objective: str
    sources: list[str]


class JointEntry(BaseModel):
    text: list[str]
    knowledge: list[str]
    tokens: dict[str, str]
    """It maps each relation to the token that stands for it."""


class StartEntry(BaseModel):
    """Describes an earlier model, from whose weights these stages of a later one started."""

    name: str
    fingerprint: str
    stages: list[str]
    sources: dict[str, SourceEntry]


class TaskEntry(BaseModel):
    """Describes the task that the model was fine-tuned on, and the `training` that it had."""

    task: str
    labels: list[str]
    """It lists the classes of `pairs`, or the span types of `tagging`, as the head orders them."""
    settings: dict[str, JsonValue]
    """Its predictions depend on these."""
    training: dict[str, JsonValue] = Field({})

    @property
    def full_settings(self) -> dict[str, JsonValue]:
        """Returns the settings to predict with, including those that are newer than the model."""
        return migrate.upgrade_task_settings(self.task, self.settings)

    @property
    def links(self) -> bool:
        """Says whether the task spells a dictionary, and so may have saved one."""
        return "strip_punctuation" in self.settings


class Manifest(Record):
    """Holds a model's `manifest.json`."""

    fingerprint: str
    keblm_ray: str = Field(default_factory=lambda: version("keblm-ray"))
    backbone: str
    revision: str | None
    """It names the backbone's commit on the hub, or is None if the backbone is in `backbone/`."""
    adapters: dict[str, AdapterEntry] = Field({})
    joint: JointEntry | None = None
    """If set, the folder is itself a Hugging Face model, and `backbone` is what it started from."""
    pooling: Pooling = "first"
    """Pretraining shaped the vectors of this pooling."""
    sources: dict[str, SourceEntry] = Field({})
    recipe: dict[str, JsonValue] = Field({})
    """It has the keys of pretraining, without those that only spread the work."""
    # These two are left out if empty, because a manifest is part of a stored corpus's fingerprint.
    started_from: list[StartEntry] = Field([], exclude_if=not_)
    """It lists the model of `start_from`, then the one that this started from, and so on."""
    table_rows: dict[str, dict[str, int]] = Field({}, exclude_if=not_)
    """By these sizes of each stage's tables, a later run can tell what the stage has held out."""
    finetuned: TaskEntry | None = None
    trained: str | None = None
    """It tells apart two trainings by the same settings, which on a GPU give other weights."""
    checksums: Checksums = Field({})
    """They cover every file but this one and the card."""

    @property
    def finder(self) -> str | None:
        """Names the adapter that finds mentions with its own head. Fine-tuning leaves none."""
        names = (name for name, entry in self.adapters.items() if entry.objective == "mentions")
        return None if self.finetuned else next(names, None)

    @property
    def fused(self) -> tuple[str, ...]:
        """Names the adapters that the fusion mixes."""
        return tuple(name for name in self.adapters if name != self.finder)

    def is_in(self, model: Location) -> bool:
        """Returns whether the folder holds this very model, whole."""
        _draft_of(model).delete()  # A killed driver may have left one.
        stored, ignored = Manifest.find_whole(model / MANIFEST), {"format", "checksums"}
        if not stored or stored.model_dump(exclude=ignored) != self.model_dump(exclude=ignored):
            return False
        if file := stored.damaged_file(model):
            log.warning(f"{file} is missing or damaged, so the model is put together again.")
        return file is None

    def damaged_file(self, model: Location) -> Location | None:
        """Returns the first of the model's files that is missing or damaged."""
        if self.checksums:
            return next((model / name for name in damaged_files(model, self.checksums)), None)
        found = (name for name in model.files() if name.partition("/")[0] in ENTRIES)
        return migrate.damaged_without_checksums(model, [*self._needed_files(), *found])

    def _needed_files(self) -> Iterator[str]:
        yield from weight_files(self.adapters, with_fusion=bool(self.fused))
        yield from (f"adapters/{name}/adapter_config.json" for name in self.adapters)
        if self.fused:
            yield "fusion/adapter_fusion_config.json"
        if self.finetuned and self.finetuned.labels:
            yield TASK_HEAD


def weight_files(adapters: Collection[str], with_fusion: bool) -> Iterator[str]:
    """Yields the files of these adapters and of their fusion, within a model's folder."""
    yield from (f"adapters/{name}/adapter.safetensors" for name in adapters)
    if with_fusion:
        yield "fusion/model_adapter_fusion.safetensors"


@contextmanager
def replacing(model: Location, manifest: Manifest) -> Iterator[Location]:
    """Yields a folder to fill. An earlier model stays until that is full, and is then replaced.

    The manifest is deleted first and moved in last, so a folder that has one is whole.
    """
    draft = _draft_of(model)
    yield draft
    checksums = checksums_of(draft, draft.files())
    manifest.model_copy(update={"checksums": checksums}).write(draft / MANIFEST)
    for entry in ENTRIES:
        (model / entry).delete()
    for name in _manifest_last(draft):
        (draft / name).move_to(model / name)
    draft.delete()


def copy_model(model: Location, target: Location) -> None:
    """Copies a model's folder. A copy that was cut short has no manifest, and is made again."""
    if not (target / MANIFEST).exists():
        for name in _manifest_last(model):
            (target / name).write_bytes((model / name).read_bytes())


def _manifest_last(model: Location) -> list[str]:
    return sorted(model.files(), key=lambda name: name == MANIFEST)


def _draft_of(model: Location) -> Location:
    return model.parent / f"{model.name}.next"


def model_card(manifest: Manifest, model_type: str, scores: Sequence[Sequence[str]]) -> str:
    """Returns the text of the card. `scores` are the rows of a table, with its titles first."""
    import jinja2  # Only now, since loading a model does not need it.

    cards = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    as_yaml = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True, default_flow_style=None)
    cards.filters.update(text=_escaped, yaml=as_yaml)
    template = cards.from_string(files(__package__).joinpath("card.md").read_text("utf-8"))
    metadata = _hub_metadata(manifest)
    values = {"metadata": metadata, "model_type": model_type, "scores": scores}
    return template.render(manifest, finder=manifest.finder, fused=manifest.fused, **values)


def write_card(model: Location, card: str) -> None:
    """Writes the card, or puts it beside one that the owner may have edited."""
    file, beside = model / CARD, model / "README.new.md"
    earlier = file.read_bytes().decode(errors="replace") if file.exists() else _sealed("")
    if earlier in (card, _sealed(earlier.rpartition(SEAL_START)[0])):
        file.write_bytes(_sealed(card).encode())
        beside.delete()
    elif SEAL.format(fingerprint(card)) not in earlier:  # Else it is an edit of this very card.
        beside.write_bytes(_sealed(card).encode())
        log.warning(f"{file} may have your edits, so it stays. The model's new card is {beside}.")


def _sealed(card: str) -> str:
    return card + SEAL.format(fingerprint(card))


def _hub_metadata(manifest: Manifest) -> dict[str, object]:
    """Leaves out the licence, which is for the owner to choose within the sources' terms."""
    fields: dict[str, object] = {"tags": ["keblm-ray", "biomedical"]}
    if manifest.adapters or manifest.joint:
        fields["library_name"] = "transformers" if manifest.joint else "adapter-transformers"
    if "/" in manifest.backbone or manifest.revision:  # Fine-tuning takes the revision away.
        fields["base_model"] = manifest.backbone
    return fields


def _escaped(text: str) -> str:
    """Returns a user's name or terms as one line, in which Markdown and HTML mean nothing."""
    return re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", " ".join(printable(text).split()))
