"""The base of every part of a recipe, and the fingerprints that identify results."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name has up to 64 letters, digits, _ and -, since it may name a folder")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]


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


def fingerprint(*parts: object) -> str:
    """A short name for JSON values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
