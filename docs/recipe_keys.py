"""Prints the page of recipe keys, from the recipe's schema. `make docs` stores it."""

import json
from collections.abc import Iterator

from keblm_ray.config.training import Execution
from keblm_ray.objectives.base import Objective
from keblm_ray.objectives.presets import OBJECTIVES, PRESETS, Method
from keblm_ray.objectives.texts import PairObjective
from keblm_ray.runs.schema import Schema, WithoutTitles, recipe_schema
from keblm_ray.sources import FORMATS
from keblm_ray.sources.base import Source

INTRODUCTION = """\
# Recipe keys

<!-- Written by `make docs`, from the docstrings of the settings classes. -->

[Training](training.md) shows how they fit together.
Each format and stage lists only the keys that it adds or changes.
"""


def reference_page() -> str:
    schema = recipe_schema()
    source, stage, contrastive = (
        kind.model_json_schema(schema_generator=WithoutTitles)["properties"]
        for kind in (Source, Objective, PairObjective)
    )
    execution = {key: stage[key] for key in Execution.model_fields}

    def section(title: str, keys: Schema, common: Schema | None = None, text: str = "") -> str:
        rows, defaults = ["| Key | Default | Meaning |", "| --- | --- | --- |"], []
        for key, spec in keys.items():
            base = (common or {}).get(key, {})
            if spec["description"] != base.get("description"):
                rows += _rows({key: spec}, schema["$defs"])
            elif _default(spec) != _default(base):
                defaults.append(f"`{key}` is {_default(spec)}")
        text = f"By default {' and '.join(defaults)}." if defaults else text
        return "\n\n".join(filter(None, [title, text, "\n".join(rows) if rows[2:] else ""]))

    def keys_of(kind: type) -> Schema:
        return schema["$defs"][kind.__name__]["properties"]

    def formats() -> Iterator[str]:
        for name in FORMATS:
            keys = {key: spec for key, spec in keys_of(FORMATS[name]).items() if key != "format"}
            yield section(f"### `format: {name}`", keys, source)

    def stages_of(method: Method, common: Schema) -> Iterator[str]:
        for name, kind in PRESETS[method].items():
            inherited = common if name in OBJECTIVES else stage
            yield section(f"### `{name}`, {method}", keys_of(kind), inherited)

    def objectives_of_any_method() -> Iterator[str]:
        for name in (name for name in OBJECTIVES if name not in PRESETS["keblm"]):
            yield section(f"### `{name}`", keys_of(OBJECTIVES[name]), stage)

    sections = [
        section("## The recipe", schema["properties"]),
        section("## Every source", source),
        *formats(),
        section("## Every stage", stage, execution),
        section(
            "### Spreading the work", execution, text="Changing one of these retrains nothing."
        ),
        section("## Every contrastive adapter", contrastive, stage),
        *stages_of("contrastive", contrastive),
        "## KEBLM's method",
        *stages_of("keblm", stage),
        "## By either method",
        *objectives_of_any_method(),
        section("## `joint`", schema["$defs"]["Joint"]["properties"], stage),
    ]
    return "\n\n".join([INTRODUCTION.strip(), *sections]) + "\n"


def _rows(keys: Schema, definitions: Schema, above: str = "") -> Iterator[str]:
    for key, spec in keys.items():
        inner = definitions.get(spec.get("$ref", "").rpartition("/")[2])
        if inner and key != "consolidate":
            yield from _rows(inner["properties"], definitions, f"{key}.")
        else:
            yield f"| `{above}{key}` | {_default(spec)} | {spec['description']} |"


def _default(key: Schema) -> str:
    default = key.get("default")
    is_empty = default is None or isinstance(default, dict)
    return "" if is_empty else f"`{json.dumps(default)}`".replace('"', "")


if __name__ == "__main__":
    print(reference_page(), end="")
