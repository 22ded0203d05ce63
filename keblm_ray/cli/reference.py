"""The recipe's JSON Schema, from the settings classes and their docstrings."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from keblm_ray.runs.methods import OBJECTIVES
from keblm_ray.runs.recipe import Recipe

Schema = dict[str, Any]


class WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def recipe_schema() -> Schema:
    schema = Recipe.model_json_schema(schema_generator=WithoutTitles)
    for own in formats_of(schema).values():
        own["required"] = ["format", *own.get("required", ())]  # It has a default only in Python.
    for kind in {kind for own in OBJECTIVES.values() for kind in own.values()}:
        schema["$defs"][kind.__name__]["required"] = ["objective"]
    del schema["properties"]["consolidate"]["default"]  # An editor would insert all of it.
    return {"$schema": WithoutTitles.schema_dialect, **schema}


def formats_of(schema: Schema) -> dict[str, Schema]:
    links = schema["properties"]["sources"]["additionalProperties"]["discriminator"]["mapping"]
    return {name: schema["$defs"][link.rpartition("/")[2]] for name, link in links.items()}
