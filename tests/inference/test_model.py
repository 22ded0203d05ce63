"""The Python interface, against the stock libraries."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

import keblm_ray
from keblm_ray.model.fusion import Fusion
from keblm_ray.tasks.linking import Linking
from tests.stock import load_stock, stock_states

ODD_TEXTS = [
    "big kidney",
    "",
    " \t",
    "[MASK] [SEP]",
    "肾囊肿 🙂",
    "Nierenzyste é",
    "liver " * 999,
    "\0",
]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "albert", "deberta-v2", "modernbert"])
def test_vectors_are_those_of_stock_adapters(runs, model_type):
    model, states = keblm_ray.load(runs(model_type)), stock_states(runs(model_type), ODD_TEXTS)
    for pooling, pool in (("first", lambda x: x[0]), ("mean", lambda x: x.mean(0))):
        expected = np.stack([pool(each) for each in states])
        np.testing.assert_allclose(model.embed(ODD_TEXTS, pooling=pooling), expected, atol=1e-4)
    assert model.embed([]).shape == (0, model.width)


def test_later_defaults_for_linking_do_not_change_a_stored_models_vectors(runs, monkeypatch):
    first_tokens = [each[0] for each in stock_states(runs(), ["big kidney"])]
    monkeypatch.setattr(Linking.model_fields["pooling"], "default", "mean")
    Linking.model_rebuild(force=True)
    try:
        assert Linking(format="table").pooling == "mean"
        vectors = keblm_ray.load(runs()).embed(["big kidney"])
    finally:
        monkeypatch.undo()
        Linking.model_rebuild(force=True)
    np.testing.assert_allclose(vectors, first_tokens, atol=1e-4)


def test_the_fusion_is_folded_once_and_the_callers_state_is_left_alone(runs):
    before = torch.random.get_rng_state()
    model = keblm_ray.load(f"file://{runs()}/model", device="cpu")
    assert torch.random.get_rng_state().equal(before)
    first = model.embed(iter(["big kidney"]))
    with patch.object(Fusion, "_fold", side_effect=AssertionError):
        model.explain("big kidney")
        with torch.autocast("cpu", torch.bfloat16):
            np.testing.assert_array_equal(model.embed(["big kidney"]), first)


def test_explain_gives_the_weights_that_the_library_reports(runs, model):
    names, text = load_stock(runs()), "Big KIDNEYs 肾"
    inputs = names["tokenizer"](text, return_tensors="pt")
    output = names["model"](**inputs, output_adapter_fusion_attentions=True)
    [by_layer] = output.adapter_fusion_attentions.values()
    explanation = model.explain(text)
    assert explanation.tokens == ["[CLS]", "Big", "KIDNEY", "s", "肾", "[SEP]"]
    assert explanation.adapters == ["descriptions", "relations", "synonyms"]
    expected = [each["output_adapter"][0] for each in by_layer.values()]
    np.testing.assert_allclose(explanation.weights, expected, atol=1e-5)
    assert np.ptp(explanation.weights) > 0.1


def test_explain_has_each_of_alberts_depths(runs):
    model = keblm_ray.load(runs("albert"))
    assert len(model._network.fused.distinct_layers) == 2
    weights = np.array(model.explain("liver " * 999).weights)
    assert weights.shape == (4, 48, 3)
    assert not np.allclose(weights[0], weights[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.embed("one text"), "a list of texts"),
        (lambda m: m.embed(["a", 2.5]), "Text 2 is a float"),
        (lambda m: m.embed(["\udc80"]), "not valid Unicode"),
        (lambda m: m.embed(["a"], pooling="max"), "first or mean"),
        (lambda m: m.link(["a"], "x.obo", top=0), "top: "),
        (lambda m: m.link(["a"], "x.owl"), "x.owl does not exist"),
        (lambda m: m.link(["a"], {"path": "x.obo", "scope": []}), "Did you mean scopes"),
        (lambda m: m.link(["a"], {"D1": "a"}), "give a file's path"),
        (lambda m: m.link(["a"], []), "the list is empty"),
        (lambda m: m.link(["a"]), "has kept none"),
        (lambda m: m.decide(["a"], "x.obo", accept_at=95), "accept_at: "),
        (lambda m: m.decide(["a"], "x.obo", accept_at=None), "accept_at: "),
        (lambda m: m.annotate(["a"], "tagger", "x.obo"), "tagger: "),
        (lambda m: m.predict(["a"]), "no head to predict with"),
        (lambda m: keblm_ray.load("no/such"), "model: no/such is neither"),
        (lambda m: keblm_ray.load("x", device="cuda:99"), "device: torch sees"),
        (lambda m: keblm_ray.load("x", device="gpu"), "device: it should be"),
        (lambda m: keblm_ray.load("x", precision="half"), "precision: it should be"),
    ],
)
def test_a_mistake_is_an_input_error(model, call, message):
    with pytest.raises(keblm_ray.InputError, match=message):
        call(model)


def test_an_uploaded_model_loads_by_its_name(runs, model, tmp_path, monkeypatch):
    """From the hub's cache, as it is after a download."""
    repository, commit = tmp_path / "models--lab--ours", "0" * 40
    shutil.copytree(runs() / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    np.testing.assert_array_equal(keblm_ray.load("lab/ours").embed(["a"]), model.embed(["a"]))


def test_using_a_model_again_imports_none_of_the_large_libraries(runs):
    keblm_ray.load(runs()).decide([], runs().parents[1] / "terms.obo")
    program = """
import json, logging, sys, keblm_ray
model = keblm_ray.load(sys.argv[1])
model.embed(["a"]), model.explain("a"), model.link(["a"], sys.argv[2])
logging.disable()
model.decide(["a"], sys.argv[2])
print(json.dumps(list(sys.modules)))"""
    arguments = [runs(), runs().parents[1] / "terms.obo"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    large = {"ray", "deepspeed", "transformers", "adapters", "sklearn", "torch._dynamo"}
    assert not large & set(json.loads(done.stdout))
    assert done.stderr == b""


def test_a_warm_link_does_not_import_pandas(runs):
    keblm_ray.load(runs()).link([], names := runs().parents[1] / "terms.obo")
    command = [sys.executable, "-X", "importtime", "-m", "keblm_ray", "link", runs(), "big kidney"]
    done = subprocess.run([*command, "--dictionary", names], capture_output=True, text=True)
    assert json.loads(done.stdout)["candidates"]
    assert "pyarrow.lib" in done.stderr
    assert "pandas.core" not in done.stderr


def test_the_manual_lists_the_whole_public_interface():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert dir(keblm_ray) == sorted(keblm_ray.__all__)
    for name in keblm_ray.__all__:
        assert getattr(keblm_ray, name).__name__ == name
        assert f"`{name}" in page
    for member in vars(keblm_ray.Model):
        assert member.startswith("_") or f"`Model.{member}" in page


def test_a_table_is_not_taken_for_its_columns_names(project):
    model, table = keblm_ray.load(project.folder / "backbone"), pd.DataFrame({"text": ["a", "b"]})
    with pytest.raises(keblm_ray.InputError, match="one column of texts"):
        model.embed(table)
    assert len(model.embed(table["text"])) == 2


WITHOUT_TORCH = """
import sys
from keblm_ray.cli import _app
from keblm_ray.inference.model import load_for_command
run, backbone, terms, notes = sys.argv[1:]
for words in (["annotate", run, notes, "--dictionary", terms], ["schema"]):
    _app()(words, standalone_mode=False)
for name in (run, backbone):
    [[span]] = load_for_command(name, None, "fp32").annotate(["No big kidney."], dictionary=terms)
    assert (span.text, span.negated) == ("big kidney", True)
assert not {"torch", "transformers", "ray"} & set(sys.modules)"""


def test_matching_and_the_schema_need_no_torch(runs, keblm):
    shutil.copytree(runs() / "model", "run")
    Path("notes.txt").write_text("No big kidney.\nA small heart.\n")
    commands = "annotate run notes.txt --dictionary terms.obo", "schema"
    with_torch = "".join(keblm(*command.split()).out for command in commands)
    arguments = "run", "backbone", "terms.obo", "notes.txt"
    program = [sys.executable, "-c", WITHOUT_TORCH, *arguments]
    assert subprocess.check_output(program, text=True) == with_torch


READING_LATER = """
import json, os, shutil, sys, keblm_ray
from keblm_ray.inference.model import load_for_command
kept, replaced = (load_for_command(name, None, "fp32") for name in ("kept", "replaced"))
assert "torch" not in sys.modules
loaded = keblm_ray.load("replaced")
shutil.rmtree("replaced"), shutil.copytree("backbone", "replaced"), os.chdir("/")
assert (loaded.embed(["big kidney"]) == kept.embed(["big kidney"])).all()
print(json.dumps(kept.embed(["big kidney"]).tolist()))
replaced.embed(["big kidney"])"""


def test_weights_that_are_read_later_are_those_of_the_model_that_was_loaded(runs, model, tmp_path):
    for name in ("kept", "replaced"):
        shutil.copytree(runs() / "model", tmp_path / name)
    shutil.copytree(runs().parents[1] / "backbone", tmp_path / "backbone")
    keblm_ray.load(tmp_path / "kept"), keblm_ray.load(tmp_path / "backbone")  # It fills the cache.
    program = [sys.executable, "-c", READING_LATER]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    np.testing.assert_allclose(json.loads(done.stdout), model.embed(["big kidney"]), atol=1e-6)
    assert "replaced has changed since it was loaded. Load it again." in done.stderr
