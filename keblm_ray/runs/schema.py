"""Builds the recipe's JSON Schema from the settings classes and their docstrings.

`make docs` stores it in the package, since importing the objectives takes seconds.
"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from keblm_ray.config.settings import Settings
from keblm_ray.objectives.presets import OBJECTIVES, PRESETS, objective_class
from keblm_ray.runs.recipe import CONSOLIDATE, Recipe
from keblm_ray.sources import FORMATS

Schema = dict[str, Any]


class WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def recipe_schema() -> Schema:
    """Returns the schema, with the formats and objectives of all installed packages."""
    formats, names = list(FORMATS.loadable().values()), OBJECTIVES.loadable()
    objectives = list(dict.fromkeys(objective_class(name, m) for m in PRESETS for name in names))
    consolidations = [preset[CONSOLIDATE] for preset in PRESETS.values()]
    classes: list[type[Settings]] = [Recipe, *formats, *objectives, *consolidations]
    links, schema = models_json_schema(
        [(kind, "validation") for kind in classes], schema_generator=WithoutTitles
    )
    definitions = schema["$defs"]

    def any_of(kinds: list[Any], key: str | None = None) -> Schema:
        choices = [links[kind, "validation"] for kind in kinds]
        for link in choices if key else ():  # The key has a default only in Python.
            definition = definitions[link["$ref"].rpartition("/")[2]]
            definition["required"] = [key, *definition.get("required", ())]
        return {"anyOf": choices}

    recipe = definitions.pop("Recipe")
    keys = recipe["properties"]
    keys["sources"]["additionalProperties"] = any_of(formats, FORMATS.key)
    keys["adapters"]["additionalProperties"] = any_of(objectives, OBJECTIVES.key)
    keys[CONSOLIDATE] = any_of(consolidations) | {"description": keys[CONSOLIDATE]["description"]}
    del definitions["Source"], definitions["Objective"]  # No recipe can name a base class.
    return {"$schema": WithoutTitles.schema_dialect, "$defs": definitions, **recipe}


def schema_text() -> str:
    return f"{json.dumps(recipe_schema(), indent=2)}\n"


if __name__ == "__main__":
    print(schema_text(), end="")
