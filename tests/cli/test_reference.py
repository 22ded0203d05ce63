"""The recipe's schema, and the page of keys."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from docs.recipe_keys import reference_page
from keblm_ray.config.registry import STORED_SCHEMA
from keblm_ray.runs.schema import recipe_schema, schema_text

ROOT = Path(__file__).parents[2]
RECIPES = [
    *ROOT.glob("jobs/*.yaml"),
    ROOT / "keblm_ray/pretrain/demo.yaml",
    ROOT / "keblm_ray/tutorial/recipe.yaml",
]


class EditorsYaml(yaml.SafeLoader):
    """In YAML 1.2, 1e-3 is a number."""


EditorsYaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-\d+$"), "123456789")


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(schema := recipe_schema())
    return Draft202012Validator(schema)


def test_what_is_generated_is_up_to_date(keblm):
    assert schema_text() == STORED_SCHEMA.read_text() == keblm("schema").out, "run `make docs`"
    assert (ROOT / "docs/recipe-keys.md").read_text() == reference_page(), "run `make docs`"


@pytest.mark.parametrize(
    "file", [f for f in RECIPES if "runtime" not in f.name], ids=lambda f: f.stem
)
def test_our_recipes_fit_the_schema(validator, file):
    validator.validate(yaml.load(file.read_text(), EditorsYaml))


def test_a_runs_own_recipe_fits_the_schema(validator, project):
    (plan := project.plan()).run.write_recipe(plan.recipe)
    validator.validate(yaml.safe_load((project.out / "recipe.yaml").read_text()))


@pytest.mark.parametrize(
    "change",
    [
        {"seeds": 1},
        {"sources": {"a": {"path": "x"}}},
        {"sources": {"a": {"format": "obo", "path": "x", "languages": ["ENG"]}}},
        {"adapters": {"a": {"objective": "synonym"}}},
        {"adapters": {"a": {"objective": "synonyms", "steps": 0}}},
    ],
)
def test_the_schema_finds_mistakes(validator, change):
    recipe = {"backbone": "b", "sources": {"a": {"format": "obo", "path": "x"}}}
    assert validator.is_valid(recipe)
    assert not validator.is_valid(recipe | change)


def test_every_key_is_described():
    schema = json.loads(STORED_SCHEMA.read_text())
    for kind in (schema, *schema["$defs"].values()):
        assert all(key.get("description") for key in kind["properties"].values()), kind["title"]
