"""From YAML and `KEY=VALUE` overrides to typed settings, or to one message that names the key."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

import numpy as np
import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from keblm_ray.config.settings import Context, Settings, all_kinds
from keblm_ray.errors import InputError
from keblm_ray.store import Location

S = TypeVar("S", bound=Settings)
Takes = Callable[[list[str]], bool]

MAX_BYTES = 1_000_000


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


def read_yaml(file: Location) -> dict[str, Any]:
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
    """Apply each `a.b.c=VALUE`, where the value is YAML."""
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{text}: an override is KEY=VALUE, as in adapters.synonyms.steps=50.")
        try:
            # A separator alone means itself. YAML would take `|` for an empty text.
            parsed = value if value in ("|", ",", ">", "\t") else yaml.load(value, _Loader)
            fields = _with(fields, key.split("."), parsed, key)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise InputError(f"{key}: the value is not valid YAML. Try quoting it.") from None
    return fields


def as_overrides(values: Mapping[str, object]) -> list[str]:
    dump = partial(json.dumps, ensure_ascii=False, default=_plain)
    return [f"{key}={dump(value)}" for key, value in values.items()]


def _plain(value: object) -> object:
    """A NumPy number, or a path."""
    return value.item() if isinstance(value, np.generic) else str(value)


def _with(fields: object, path: list[str], value: object, key: str) -> dict[str, Any]:
    """A copy, because YAML's anchors let several keys share one mapping."""
    if fields is not None and not isinstance(fields, dict):
        raise InputError(f"{key}: the key above {path[0]} holds a value, not further keys.")
    first, *rest = path
    fields = dict(fields or {})
    fields[first] = _with(fields.get(first), rest, value, key) if rest else value
    return fields


def validate(kind: type[S], fields: dict[str, Any], context: Context | None = None) -> S:
    try:
        return kind.model_validate(fields, context=context)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling says more.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        takes = partial(_takes, kind, fields, context)
        raise InputError(_explain(error, fields, takes)) from None


def _takes(
    kind: type[Settings], fields: dict[str, Any], context: Context | None, path: list[str]
) -> bool:
    """Whether the key at `path` is one that may stand there."""
    try:
        kind.model_validate(_with(fields, path, None, ""), context=context)
    except ValidationError as failure:
        refused = (each for each in failure.errors() if each["type"] == "extra_forbidden")
        return all(each["loc"][-1] != path[-1] for each in refused)
    return True


def _explain(error: ErrorDetails, fields: dict[str, Any], takes: Takes) -> str:
    path, context = _path(error, fields), error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            problem = f"there is no such key{_suggestion(path, takes)}"
        case "missing":
            problem = "this key is required"
        case "union_tag_not_found":
            path, problem = [*path, context["discriminator"].strip("'")], "this key is required"
        case "union_tag_invalid":
            path = [*path, context["discriminator"].strip("'")]
            problem = f"'{context['tag']}' is none of {context['expected_tags']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            problem = "expected `key: value` pairs"
        case "value_error":
            problem = str(context["error"])
        case _:
            problem = error["msg"].replace("Input should", "it should")
    message = f"{'.'.join(path)}: {problem}" if path else problem
    return message if message.endswith("?") else f"{message}."


def _path(error: ErrorDetails, fields: object) -> list[str]:
    """The dotted key, without the names of formats and objectives that pydantic puts in it."""
    path, parts = [], iter(error["loc"])
    for part in parts:
        if part != "[key]":
            path.append(str(part))
        fields = fields.get(part) if isinstance(fields, dict) else None
        is_entry = len(path) == 2 and path[0] in ("sources", "adapters")
        if (is_entry and isinstance(fields, dict)) or path[-1:] == ["dictionary"]:
            next(parts, None)
    return path


def _suggestion(path: list[str], takes: Takes) -> str:
    *above, key = path
    known = {f.alias or name for kind in all_kinds() for name, f in kind.model_fields.items()}
    if key in known:
        return " here"
    similar = get_close_matches(key.lower(), known, n=5, cutoff=0.7)
    close = [each for each in similar if takes([*above, each])]
    return f". Did you mean {close[0]}?" if close else ""
