"""Keeps what a run or a fine-tuning began with: its settings and its backbone's commit.

With these, a newer keblm-ray or a newer backbone gives it the fingerprints that it had. The record
is `run.json` or `study.json`, the file that marks a folder as ours.

Settings are kept by *kind*, a name made of the user's own words: `recipe`, `source.obo`,
`keblm.synonyms`, `contrastive.consolidate`, `joint` or `task.linking`.
"""

from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, JsonValue, TypeAdapter
from pydantic_core import to_jsonable_python

from keblm_ray.config.settings import Settings
from keblm_ray.config.training import Optimization
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.manifest import Manifest
from keblm_ray.runs import migrate
from keblm_ray.runs.recipe import CONSOLIDATE, DEFAULT_METHOD, Recipe
from keblm_ray.sources.base import Source
from keblm_ray.store import Location, Record
from keblm_ray.store.record import FORMAT, Checksums

S = TypeVar("S", bound=Settings)
Trained = TypeVar("Trained", bound=Optimization)


class KeptSettings(BaseModel):
    """Holds the settings of one kind, in full, as they were when the run first used that kind."""

    defaults: dict[str, JsonValue]
    """A key has this value if the user leaves it out. A nested key is dotted."""
    added: list[str] = Field([])
    """These keys are newer than the run. No fingerprint has them while they are left alone."""
    versions: list[int] = Field([])
    """The run has used these versions of the reader or objective, oldest first."""

    def fill(self, settings: S) -> S:
        """Returns the settings with the run's value for each key that the user has left out."""
        for key, today in _defaults(settings).items():
            if self.defaults[key] != today and key != "tiny_lr":
                settings = _with_default(settings, key, self.defaults[key])
        return settings

    def with_lr(self, settings: Trained, width: int) -> Trained:
        """Sets a default `lr` by the width, since a rate that suits BERT-tiny wrecks BERT-base."""
        tiny_lr: Any = self.defaults["tiny_lr"]
        lr = settings.lr or float(f"{tiny_lr * (128 / width) ** 1.5:.2g}")
        return settings.model_copy(update={"lr": lr})

    def identity(self, settings: Settings, keys: set[str], version: int = 1) -> dict[str, Any]:
        """Returns the values of these keys as they go into a fingerprint."""
        values = settings.model_dump(mode="json", include=keys)
        for path in self.added:
            parent, _, key = path.rpartition(".")
            siblings = values.get(parent, {}) if parent else values
            if key in siblings and siblings[key] == self.defaults[path]:
                del siblings[key]
                if parent and not siblings:
                    del values[parent]
        return values | {"_version": version} if version > 1 else values

    def use_version(self, version: int) -> None:
        if version not in self.versions:
            self.versions.append(version)


class EarlierModel(BaseModel):
    """Holds all that a run needs to know of the model that it starts from."""

    name: str
    manifest: Manifest
    checksums: Checksums
    """They cover the files that the run copies."""
    reduction_factor: int
    backbone: str | None = None
    """A backbone with this fingerprint was found to have the same weights as the model's."""


class RunMetadata(Record):
    """Holds the content of `run.json`, or of a fine-tuning's `study.json`."""

    first_format: int = FORMAT
    """The oldest results that the folder may hold are of this format."""
    settings: dict[str, KeptSettings] = Field({})
    default_method: str | None = DEFAULT_METHOD
    """A recipe that names no method gets this one. Only migration leaves it open."""
    method: str | None = None
    """The latest training used this method."""
    revisions: dict[str, str] = Field({})
    """Pins the commit that each `backbone@revision` was, when the run first used it."""
    poolings: dict[str, Pooling | None] = Field({})
    """Holds the pooling that format 2 took those commits to state."""
    inputs: dict[str, list[str]] = Field({})
    """Holds the fingerprints of each source's inputs at the latest training."""
    batch_sizes: dict[str, int] = Field({})
    """Keeps each stage's default batch size that was rounded up for its workers."""
    example_salts: dict[str, dict[str, Any]] = Field({})
    """For each adapter, these fixed values of its loss's keys are part of its examples' names."""
    same_examples: dict[str, bool] = Field({})
    """Says whether a corrected reader gave the same examples, by `EARLIER:LATER` fingerprints."""
    starts: dict[str, EarlierModel] = Field({})
    """Holds the model that each path of `start_from` had, when the run last took it."""

    @classmethod
    def at(cls, mark: Location) -> Self:
        """Returns the stored metadata, or that of a new run if the file does not exist."""
        try:
            return cls.find(mark) or cls()
        except OSError as error:
            raise InputError(f"--out: cannot read {mark.parent}: {error}") from None

    def method_for(self, recipe: dict[str, Any]) -> str:
        """Returns the method of a recipe that names none."""
        return self.default_method or migrate.implied_method(recipe)

    @classmethod
    def upgrade(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        return migrate.upgrade_metadata(fields, file)

    def kept(self, kind: str, settings: Settings) -> KeptSettings:
        """Returns the run's settings of a kind. A kind or key that is new gets today's default."""
        today = _defaults(settings)
        kept = self.settings.setdefault(kind, KeptSettings(defaults=today))
        kept.added += [key for key in today if key not in kept.defaults]
        kept.defaults = today | kept.defaults
        return kept

    def kept_source(self, source: Source) -> KeptSettings:
        return self.kept(source_kind(source), source)

    def fill_sources(self, settings: S) -> S:
        """Fills in each source within the settings, such as a task's dictionaries."""
        for key, value in settings:
            if isinstance(value, Source):
                settings = _with_value(settings, key, self.kept_source(value).fill(value))
            elif isinstance(value, Settings):
                settings = _with_value(settings, key, self.fill_sources(value))
        return settings

    def revision(self, backbone: str, asked: str | None = None) -> str | None:
        """Returns the commit that the run has pinned for that revision, or else the revision."""
        return self.revisions.get(f"{backbone}@{asked or 'main'}", asked)

    def pin_revision(self, backbone: str, asked: str | None, commit: str) -> None:
        self.revisions[f"{backbone}@{asked or 'main'}"] = commit


def source_kind(source: Source) -> str:
    return f"source.{source.format}"


def _defaults(settings: Settings) -> dict[str, JsonValue]:
    """Returns today's default of each key, with the rate that a default `lr` is scaled from."""
    # A recipe's stages are kinds of their own, and its method decides how it is parsed.
    skipped = ("method", CONSOLIDATE) if isinstance(settings, Recipe) else ()
    defaults: dict[str, JsonValue] = {}
    for key, field in type(settings).model_fields.items():
        if field.is_required() or key in skipped:
            continue
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Settings):
            nested = default.model_dump(mode="json")
            defaults |= {f"{key}.{inner}": value for inner, value in nested.items()}
        else:
            defaults[key] = to_jsonable_python(default)
    if isinstance(settings, Optimization):
        defaults["tiny_lr"] = settings.tiny_lr
    return defaults


def _with_default(settings: S, path: str, default: JsonValue) -> S:
    key, _, inner = path.partition(".")
    if inner:
        return _with_value(settings, key, _with_default(getattr(settings, key), inner, default))
    if key in settings.model_fields_set:
        return settings
    annotation: Any = type(settings).model_fields[key].annotation
    return _with_value(settings, key, TypeAdapter(annotation).validate_python(default))


def _with_value(settings: S, key: str, value: object) -> S:
    """Returns a copy that still knows which keys the user wrote, as some defaults depend on it."""
    copy = settings.model_copy(update={key: value})
    copy.model_fields_set.intersection_update(settings.model_fields_set)
    return copy
