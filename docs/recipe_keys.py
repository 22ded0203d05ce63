"""Prints the page of recipe keys, from the recipe's schema. `make docs` stores it."""

import json
from collections.abc import Iterator

from keblm_ray.objectives.contrastive import Contrastive

from keblm_ray.cli.reference import Schema, WithoutTitles, formats_of, recipe_schema
from keblm_ray.config.training import Execution
from keblm_ray.objectives.base import Method, Objective
from keblm_ray.runs.methods import OBJECTIVES
from keblm_ray.sources.base import Source

INTRODUCTION = """\
# Recipe keys

<!-- Written by `make docs`, from the docstrings of the settings classes. -->

[Recipes](recipes.md) shows how they fit together.
Each format and stage lists only the keys that it adds or changes.
"""


def reference_page() -> str:
    schema = recipe_schema()
    source, stage, contrastive = (
        kind.model_json_schema(schema_generator=WithoutTitles)["properties"]
        for kind in (Source, Objective, Contrastive)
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

    def each_format() -> Iterator[str]:
        for name, kind in formats_of(schema).items():
            keys = {key: each for key, each in kind["properties"].items() if key != "format"}
            yield section(f"### `format: {name}`", keys, source)

    def stages_of(method: Method, common: Schema, consolidation: str) -> Iterator[str]:
        for name, kind in OBJECTIVES[method].items():
            if kind.method == method:
                keys = schema["$defs"][kind.__name__]["properties"]
                yield section(f"### `{name}`, {method}", keys, common)
        keys = schema["$defs"][consolidation]["properties"]
        yield section(f"### `consolidate`, {method}", keys, stage)

    sections = [
        section("## The recipe", schema["properties"]),
        section("## Every source", source),
        *each_format(),
        section("## Every stage", stage, execution),
        section(
            "### Spreading the work", execution, text="Changing one of these retrains nothing."
        ),
        section("## Every contrastive adapter", contrastive, stage),
        *stages_of("contrastive", contrastive, "ContrastiveConsolidation"),
        "## KEBLM's method",
        *stages_of("keblm", stage, "Consolidation"),
        section("## `joint`", schema["$defs"]["Joint"]["properties"], stage),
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
