"""Prints the page of recipe keys, from the recipe's schema. `make docs` stores it."""

import json
from collections.abc import Iterator

from keblm_ray.cli.reference import TAGS, Schema, WithoutTitles, kinds_of, recipe_schema
from keblm_ray.config.training import Execution
from keblm_ray.objectives.base import Objective
from keblm_ray.sources.base import Source

INTRODUCTION = """\
# Recipe keys

<!-- Written by `make docs`, from the docstrings of the settings classes. -->

[Recipes](recipes.md) shows how they fit together.
Each format and stage lists only the keys that it adds or changes.
"""


def reference_page() -> str:
    schema = recipe_schema()
    source, stage = (
        kind.model_json_schema(schema_generator=WithoutTitles)["properties"]
        for kind in (Source, Objective)
    )
    execution = {key: stage[key] for key in Execution.model_fields}

    def section(title: str, keys: Schema, common: Schema | None = None, text: str = "") -> str:
        rows, defaults = ["| Key | Default | Meaning |", "| --- | --- | --- |"], []
        for key, each in keys.items():
            base = (common or {}).get(key, {})
            if each["description"] != base.get("description"):
                rows += _rows({key: each}, schema["$defs"])
            elif _default(each) != _default(base):
                defaults.append(f"`{key}` is {_default(each)}")
        text = f"By default {' and '.join(defaults)}." if defaults else text
        return "\n\n".join(filter(None, [title, text, "\n".join(rows) if rows[2:] else ""]))

    def each_kind(key: str, common: Schema) -> Iterator[str]:
        for name, kind in kinds_of(schema, key).items():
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
