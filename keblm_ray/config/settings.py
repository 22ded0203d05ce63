"""The base of every part of a recipe and of a task file."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo

from keblm_ray.store import Location


@dataclasses.dataclass(frozen=True)
class Context:
    """What a file's settings mean depends on where the file lies."""

    base: Path = Path()
    """The folder that relative paths start from."""

    @classmethod
    def of(cls, file: Location) -> Self:
        return cls(Path(file.path).parent if file.is_local else Path())


def _absolute(path: str, info: ValidationInfo) -> str:
    """Returns the path in a form that every process can open."""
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


class Versioned(Settings):
    """A format or an objective, whose results are stored, and may later be found wrong."""

    version: ClassVar[int] = 1
    """Raise this with any correction that changes what is stored."""
    correction: ClassVar[str] = ""
    """What the versions since the first have corrected, in whole sentences for the user."""
