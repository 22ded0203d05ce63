"""The recipe's JSON Schema, and the page of keys that is made from it.

Both come from the settings classes and their docstrings. `make docs` stores them in `docs/`.
"""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.training import Execution
from keblm_ray.recipe import Recipe
from keblm_ray.sources.base import Source

Schema = dict[str, Any]
TAGS = {"sources": "format", "adapters": "objective"}
INTRODUCTION = """\
# Recipe keys

<!-- Written by `make docs`, from the docstrings of the settings classes. -->

[Recipes](recipes.md) shows how they fit together.
A format or a stage lists only what it adds or changes.
"""


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def recipe_schema() -> Schema:
    schema = Recipe.model_json_schema(schema_generator=_WithoutTitles)
    for key, tag in TAGS.items():
        for own in _kinds(schema, key).values():
            own["required"] = [tag, *own.get("required", ())]  # It has a default only in Python.
    del schema["properties"]["consolidate"]["default"]  # An editor would insert all of it.
    return {"$schema": _WithoutTitles.schema_dialect, **schema}


def reference_page() -> str:
    schema = recipe_schema()
    source, stage = (
        kind.model_json_schema(schema_generator=_WithoutTitles)["properties"]
        for kind in (Source, Objective)
    )
    execution = {key: stage[key] for key in Execution.model_fields}

    def section(title: str, keys: Schema, common: Schema | None = None, text: str = "") -> str:
        rows, defaults = ["| Key | Default | Meaning |", "| --- | --- | --- |"], []
        for key, each in keys.items():
            if each["description"] != (base := (common or {}).get(key, {})).get("description"):
                rows += _rows({key: each}, schema["$defs"])
            elif _default(each) != _default(base):
                defaults.append(f"`{key}` is {_default(each)}")
        text = f"By default {' and '.join(defaults)}." if defaults else text
        return "\n\n".join(filter(None, [title, text, "\n".join(rows) if rows[2:] else ""]))

    def each_kind(key: str, common: Schema) -> Iterator[str]:
        for name, kind in _kinds(schema, key).items():
            keys = {k: each for k, each in kind["properties"].items() if k != TAGS[key]}
            yield section(f"### `{TAGS[key]}: {name}`", keys, common)

    sections = [
        section("## The recipe", schema["properties"]),
        section("## Every source", source),
        *each_kind("sources", source),
        section("## Every stage", stage, execution),
        section(
            "### Spreading the work", execution, text="Changing one of these retrains nothing."
        ),
        *each_kind("adapters", stage),
        section("### `consolidate`", schema["$defs"]["Consolidation"]["properties"], stage),
        section("### `joint`", schema["$defs"]["Joint"]["properties"], stage),
    ]
    return "\n\n".join([INTRODUCTION.strip(), *sections]) + "\n"


def _kinds(schema: Schema, key: str) -> dict[str, Schema]:
    """The formats or the objectives, by name."""
    links = schema["properties"][key]["additionalProperties"]["discriminator"]["mapping"]
    return {name: schema["$defs"][link.rpartition("/")[2]] for name, link in links.items()}


def _rows(keys: Schema, definitions: Schema, above: str = "") -> Iterator[str]:
    for key, each in keys.items():
        inner = definitions.get(each.get("$ref", "").rpartition("/")[2])
        if inner and key != "consolidate":
            yield from _rows(inner["properties"], definitions, f"{key}.")
        else:
            yield f"| `{above}{key}` | {_default(each)} | {each['description']} |"


def _default(key: Schema) -> str:
    default = key.get("default")
    is_empty = default is None or isinstance(default, dict)
    return "" if is_empty else f"`{json.dumps(default)}`".replace('"', "")


if __name__ == "__main__":
    print(reference_page(), end="")
