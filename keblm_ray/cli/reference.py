"""The recipe's JSON Schema, from the settings classes and their docstrings."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from keblm_ray.runs.recipe import Recipe

Schema = dict[str, Any]
TAGS = {"sources": "format", "adapters": "objective"}


class WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def recipe_schema() -> Schema:
    schema = Recipe.model_json_schema(schema_generator=WithoutTitles)
    for key, tag in TAGS.items():
        for own in kinds_of(schema, key).values():
            own["required"] = [tag, *own.get("required", ())]  # It has a default only in Python.
    del schema["properties"]["consolidate"]["default"]  # An editor would insert all of it.
    return {"$schema": WithoutTitles.schema_dialect, **schema}


def kinds_of(schema: Schema, key: str) -> dict[str, Schema]:
    """The formats or the objectives, by name."""
    links = schema["properties"][key]["additionalProperties"]["discriminator"]["mapping"]
    return {name: schema["$defs"][link.rpartition("/")[2]] for name, link in links.items()}
