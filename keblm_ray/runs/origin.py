"""What a run began with, and keeps: the defaults, the backbone's commit, and versions.

With these, a newer keblm-ray or a newer backbone gives a run the fingerprints that it had. The
record is the file that marks a folder as a run's, or as a fine-tuning's.
"""

from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files
from typing import Any, Self, TypeVar

import yaml
from pydantic import Field

from keblm_ray.config.parsing import read_yaml, validate
from keblm_ray.config.settings import Context, Defaults, Settings, Versioned, all_kinds
from keblm_ray.config.training import Optimization
from keblm_ray.errors import InputError
from keblm_ray.model.backbone import Pooling
from keblm_ray.store import Location, Record

Kind = TypeVar("Kind", bound=Settings)
Trained = TypeVar("Trained", bound=Optimization)


class Origin(Record):
    defaults: Defaults = Field({})
    revisions: dict[str, str] = Field({})
    """The commit that each `backbone@revision` was, when the run first used it."""
    poolings: dict[str, Pooling | None] = Field({})
    """What each of those commits states, since the hub may not be there to say so again."""
    method: str | None = None
    """That of its latest training."""
    inputs: dict[str, list[str]] = Field({})
    """Each source's at that training, by the fingerprints of their raw rows."""
    versions: dict[str, int] = Field({})
    """Of each format and objective, by its class, when the run first used it."""
    first_adapters: dict[str, dict[str, Any]] = Field({})
    """A format-1 run's adapters. It named their examples by their losses' settings too."""

    @classmethod
    def at(cls, mark: Location) -> Self:
        """The folder's own, or today's for a folder that has none."""
        try:
            origin = cls.find(mark) or cls()
            if origin.format == 1:
                origin = cls._of_format_1(mark.parent / "recipe.yaml")
        except OSError as error:
            raise InputError(f"--out: cannot read {mark.parent}: {error}") from None
        today = {kind.__name__: kind.defaults() for kind in all_kinds()}
        origin.defaults = dict(sorted((today | origin.defaults).items()))
        return origin

    @classmethod
    def _of_format_1(cls, recipe_file: Location) -> Self:
        """The first release stored no origin. Its defaults are known, and a run has its recipe."""
        defaults = yaml.safe_load(files(__package__).joinpath("format_1.yaml").read_text("utf-8"))
        origin = cls(defaults=defaults, versions=dict.fromkeys(defaults, 1))
        recipe = read_yaml(recipe_file) if recipe_file.exists() else {}
        origin.first_adapters = recipe.get("adapters", {})
        if recipe.get("revision"):
            origin.keep_revision(recipe["backbone"], None, recipe["revision"])
        return origin

    def revision(self, backbone: str, asked: str | None = None) -> str | None:
        return self.revisions.get(f"{backbone}@{asked or 'main'}", asked)

    def keep_revision(self, backbone: str, asked: str | None, commit: str) -> None:
        self.revisions[f"{backbone}@{asked or 'main'}"] = commit

    def keep_versions(self, used: Iterable[Versioned], take_corrections: bool) -> None:
        today = {type(each).__name__: each.version for each in used}
        self.versions = self.versions | today if take_corrections else today | self.versions

    def corrections(self, used: Mapping[str, Versioned]) -> Iterator[str]:
        """A note for each that the run has an older version of. They are by their recipe keys."""
        for key, each in used.items():
            kept = self.versions.get(type(each).__name__, each.version)
            if kept < each.version:
                yield (
                    f"{key}: this run keeps what version {kept} made, and version {each.version} "
                    f"has a correction. {each.correction} To take it, run again with "
                    "take_corrections=true, which redoes all that depends on it."
                )

    def with_defaults(self, settings: Kind) -> Kind:
        """For settings that the code has made, with today's defaults."""
        given = settings.model_dump(exclude_unset=True)
        return validate(type(settings), given, Context(defaults=self.defaults))

    def with_lr(self, settings: Trained, width: int) -> Trained:
        """A rate that suits BERT-tiny wrecks BERT-base, which by default gets a fifteenth of it."""
        tiny_lr: Any = self.defaults[type(settings).__name__]["tiny_lr"]
        lr = settings.lr or float(f"{tiny_lr * (128 / width) ** 1.5:.2g}")
        return settings.model_copy(update={"lr": lr})

    def identity(self, settings: Settings, keys: set[str] | None = None) -> dict[str, Any]:
        """Those of the settings, as JSON for a fingerprint.

        A key that is newer than the run is left out for as long as it changes nothing.
        """
        kind, values = type(settings), settings.model_dump(mode="json", include=keys)
        unchanged = kind.defaults() | kind.value_before_added
        for key in list(values):
            own, earlier = getattr(settings, key), unchanged.get(key)
            if isinstance(own, Settings):
                values[key] = self.identity(own)
                if isinstance(earlier, dict):
                    earlier = self.identity(self.with_defaults(validate(type(own), earlier)))
            is_newer = key in unchanged and key not in self.defaults[kind.__name__]
            if is_newer and values[key] == earlier:
                del values[key]
        version = self.versions.get(kind.__name__, 1)
        return values | {"_version": version} if version > 1 else values
