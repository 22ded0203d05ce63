"""The base of every part of a recipe and of a task file."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue, ValidationInfo
from pydantic_core import to_jsonable_python

from keblm_ray.store import Location

Defaults = dict[str, dict[str, JsonValue]]
"""By the name of a settings class, and then by key."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What a file's settings mean depends on where it lies, and on the run that it is for."""

    base: Path = Path()
    """Where relative paths start."""
    defaults: Defaults = dataclasses.field(default_factory=dict)
    """In place of today's."""

    @classmethod
    def of(cls, file: Location, defaults: Defaults | None = None) -> Self:
        return cls(Path(file.path).parent if file.is_local else Path(), defaults or {})


def _absolute(path: str, info: ValidationInfo) -> str:
    """As every process can open it."""
    return path if "://" in path else str(Location.of(path, (info.context or Context()).base))


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name has up to 64 letters, digits, _ and -, since it may name a folder")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
PathOrUri = Annotated[str, AfterValidator(_absolute)]


def _describe(schema: dict[str, Any], kind: type[BaseModel]) -> None:
    """A key that only gets another default keeps the description that it had in a base class."""
    bases = [base for base in kind.__mro__ if issubclass(base, BaseModel)]
    schema.pop("description", None)  # A class's docstring is for those who read the code.
    for name, field in kind.model_fields.items():
        texts = (base.model_fields[name].description for base in bases if name in base.model_fields)
        if text := next(filter(None, texts), None):
            schema["properties"][field.alias or name]["description"] = " ".join(text.split())


class Settings(BaseModel):
    """Typed, immutable keys. An unknown key is an error, and a field's docstring describes it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_describe,
    )

    value_before_added: ClassVar[dict[str, JsonValue]] = {}
    """For each key that came after the first release, the value that does what was done without
    it. A run that began before the key existed gets this value, whatever the default is."""

    @classmethod
    def defaults(cls) -> dict[str, JsonValue]:
        """Today's, by key."""
        fields = cls.model_fields.items()
        return {key: _as_json(field.default) for key, field in fields if not field.is_required()}

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _with_kept_defaults(
        cls, given: object, validate: Callable[[object], Self], info: ValidationInfo
    ) -> Self:
        """Fills in the keys that are left out, where the context keeps other defaults for them."""
        kept = (info.context or Context()).defaults.get(cls.__name__)
        if kept is None or not isinstance(given, dict):
            return validate(given)
        today = cls.defaults()
        kept = today | cls.value_before_added | kept
        filled = {}
        for name, field in cls.model_fields.items():
            is_nested = isinstance(field.default, Settings)  # Its own defaults may be kept ones.
            key = field.alias or name
            if key not in given and name in today and (is_nested or kept[name] != today[name]):
                filled[key] = kept[name]
        settings = validate(filled | given)
        settings.model_fields_set.difference_update(filled)
        return settings


def _as_json(default: object) -> JsonValue:
    if isinstance(default, Settings):
        return default.model_dump(mode="json", exclude_unset=True)
    return to_jsonable_python(default)


class Versioned(Settings):
    """A format or an objective, whose results are stored, and may later be found wrong."""

    version: ClassVar[int] = 1
    """Raise it with any correction that changes what is stored."""
    correction: ClassVar[str] = ""
    """What its versions since the first have corrected, in whole sentences for the user."""


def all_kinds(base: type[Settings] = Settings) -> set[type[Settings]]:
    """The settings classes that have been imported."""
    return {base}.union(*map(all_kinds, base.__subclasses__()))
