"""Defines the base class of recipes and task files, and reads them from YAML and overrides.

Whatever is wrong with them ends in one message that names the key.
"""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import ErrorDetails

from keblm_ray.errors import InputError, without_secrets
from keblm_ray.store import Location
from keblm_ray.store.addresses import escaped, is_address

S = TypeVar("S", bound="Settings")

MAX_BYTES = 1_000_000
REQUIRED, NOT_A_MAPPING = "this key is required", "expected `key: value` pairs"


@dataclass(frozen=True)
class Context:
    """Holds the folder that a file's relative paths start from."""

    base: Path = Path()

    @classmethod
    def of(cls, file: "KeysFile") -> "Context":
        if isinstance(file, GivenKeys):
            return file.context
        return cls(Path(file.path).parent if file.is_local else Path())


@dataclass(frozen=True)
class GivenKeys:
    """Stands in for the file of a recipe or a task, whose keys a program has given."""

    name: str
    fields: dict[str, Any]
    context: Context

    def __str__(self) -> str:
        return self.name


KeysFile = Location | GivenKeys


def _absolute(path: str, info: ValidationInfo) -> str:
    """Returns the path in a form that every process can open."""
    if is_address(path):
        return escaped(path)
    return path if "://" in path else str(Location.of(path, (info.context or Context()).base))


def _as_stored(path: str) -> str:
    """Keeps a web address's secrets out of JSON, which is stored, shown and sent to trackers."""
    return without_secrets(path) if is_address(path) else path


def as_sha256(given: object) -> str:
    """Also takes a checksum in capitals, or after `sha256:`, as download pages show it."""
    found = isinstance(given, str) and re.fullmatch(r"(?i)\s*(?:sha256:)?([0-9a-f]{64})\s*", given)
    if not found:
        raise ValueError("a SHA-256 is 64 hexadecimal digits, in quotes if all are decimal")
    return found[1].lower()


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a name has up to 64 letters, digits, _ and -, since it may name a folder")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
PathOrUri = Annotated[str, AfterValidator(_absolute), PlainSerializer(_as_stored, when_used="json")]
Sha256 = Annotated[str, BeforeValidator(as_sha256)]


def _describe(schema: dict[str, Any], kind: type[BaseModel]) -> None:
    """Lets a key that only gets another default keep its base class's description."""
    bases = [base for base in kind.__mro__ if issubclass(base, BaseModel)]
    schema.pop("description", None)  # A class's docstring is for those who read the code.
    for name, field in kind.model_fields.items():
        texts = (base.model_fields[name].description for base in bases if name in base.model_fields)
        if text := next(filter(None, texts), None):
            schema["properties"][field.alias or name]["description"] = " ".join(text.split())


class Settings(BaseModel):
    """Holds typed, immutable keys, each described by its docstring. It refuses any other key."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra=_describe,
    )


class Versioned(Settings):
    """Gives a version to a format or an objective, whose stored results may later prove wrong."""

    version: ClassVar[int] = 1
    """Raise this with any correction that changes what is stored."""
    correction: ClassVar[str] = ""
    """It tells the user, in whole sentences, what the versions since the first have corrected."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value != "<<":  # Keys are names, even `2024` and `no`.
                    key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_yaml(file: KeysFile) -> dict[str, Any]:
    """Reads the keys of a recipe or a task file."""
    if isinstance(file, GivenKeys):
        return dict(file.fields)
    if not file.is_file():
        raise InputError(f"{file} {'is a folder' if file.exists() else 'does not exist'}.")
    if file.stamp()[0] > MAX_BYTES:
        raise InputError(f"{file} has over {MAX_BYTES:,} bytes, too many for a recipe.")
    try:
        fields = yaml.load(file.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{file}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError, OSError) as error:
        raise InputError(f"{file} cannot be read as YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{file} should hold `key: value` lines.")
    return fields


def override(fields: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Applies each `a.b.c=VALUE`, where the value is YAML."""
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{text}: an override is KEY=VALUE, as in adapters.synonyms.steps=50.")
        try:
            # A separator alone means itself. YAML would take `|` for an empty text.
            parsed = value if value in ("|", ",", ">", "\t") else yaml.load(value, _Loader)
            fields = with_key(fields, key.split("."), parsed, key)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise InputError(f"{key}: the value is not valid YAML. Try quoting it.") from None
    return fields


def as_overrides(values: Mapping[str, object]) -> list[str]:
    """Writes Python values as `KEY=VALUE` overrides."""
    dump = partial(json.dumps, ensure_ascii=False, default=str)
    return [f"{key}={dump(value)}" for key, value in values.items()]


def with_key(fields: object, path: list[str], value: object, key: str) -> dict[str, Any]:
    """Sets a key in a copy, because YAML's anchors let several keys share one mapping."""
    if fields is not None and not isinstance(fields, dict):
        raise InputError(f"{key}: the key above {path[0]} holds a value, not further keys.")
    first, *rest = path
    fields = dict(fields or {})
    fields[first] = with_key(fields.get(first), rest, value, key) if rest else value
    return fields


def validate(kind: type[S], fields: dict[str, Any], context: Context | None = None) -> S:
    """Returns the settings, or raises an `InputError` of one line that names the wrong key."""

    def accepts(path: list[str]) -> bool:
        try:
            kind.model_validate(with_key(fields, path, None, ""), context=context)
        except ValidationError as failure:
            unknown = (error for error in failure.errors() if error["type"] == "extra_forbidden")
            return all(error["loc"][-1] != path[-1] for error in unknown)
        return True

    try:
        return kind.model_validate(fields, context=context)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling says more.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise InputError(_explain(error, accepts)) from None


def key_error(key: str, problem: str) -> ValidationError:
    """Returns what a validator raises to blame one key of the mapping that it was given."""
    context = {"error": ValueError(problem)}
    return ValidationError.from_exception_data(
        key, [{"type": "value_error", "loc": (key,), "input": None, "ctx": context}]
    )


def _explain(error: ErrorDetails, accepts: Callable[[list[str]], bool]) -> str:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    match error["type"]:
        case "extra_forbidden":
            problem = f"there is no such key{_suggestion(path, accepts)}"
        case "missing":
            problem = REQUIRED
        case "model_type" | "model_attributes_type" | "dict_type":
            problem = NOT_A_MAPPING
        case "value_error":
            problem = str(error["ctx"]["error"])
        case _:
            problem = error["msg"].replace("Input should", "it should")
    message = f"{'.'.join(path)}: {problem}" if path else problem
    return message if message.endswith(("?", ".")) else f"{message}."


def _suggestion(path: list[str], accepts: Callable[[list[str]], bool]) -> str:
    *above, key = path
    known = _keys_of(Settings)
    if key in known:
        return " here"
    similar = get_close_matches(key.lower(), known, n=5, cutoff=0.7)
    accepted = [other for other in similar if accepts([*above, other])]
    return f". Did you mean {accepted[0]}?" if accepted else ""


def _keys_of(kind: type[Settings]) -> set[str]:
    """Returns the keys of a class, and of all its subclasses that have been imported."""
    keys = {field.alias or name for name, field in kind.model_fields.items()}
    return keys.union(*map(_keys_of, kind.__subclasses__()))
