"""A sentence encoder gives the vectors that sentence-transformers gives, or is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.model.loader import SavedModel
from tests.backbones import save_backbone
from tests.model.encoders import CASED, add_modules, published_vectors, write_json

NAMES = ["big eye", "sore rib", "small heart of the liver"]
TEXTS = [*NAMES, "Big KIDNEY", "x", "", " spaces  around ", "肾囊肿 é ΟΔΟΣ", "liver is big " * 99]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "The query: ", "document": "text: "}}
PROMPTED = PROMPTS | {"default_prompt_name": "query"}


def dense(inputs, outputs, activation="Tanh", **keys):
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", sizes | {"activation_function": activation} | keys


NEW = {
    **{mode: {"pooling": {"pooling_mode": mode}} for mode in MODES},
    "reversed": {"pooling": {"pooling_mode": MODES[::-1]}},
    "normalized": {"after": [("Normalize", {})], "transformer": {"max_seq_length": 12}},
    "stacked": {
        "after": [
            *(dense(32, 24, "GELU", use_residual=True), ("Dropout", {})),
            *(dense(24, 24, "ReLU", use_residual=True), ("LayerNorm", {"dimension": 24})),
            *(dense(24, 8, "Identity", bias=False), ("Normalize", {})),
        ]
    },
    "pickled": {"after": [dense(32, 8)], "safetensors": False},
    "truncated": {"after": [("Normalize", {})], "model": {"truncate_dim": 5}},
    "named-prompts": {"model": PROMPTS},
    "prompted": {"model": PROMPTED, "transformer": {"max_seq_length": 20}},
    "unpooled-prompt": {
        "model": PROMPTED,
        "pooling": {"pooling_mode": MODES, "include_prompt": False},
    },
    "prompted-bytes": {
        "backbone": "roberta",
        "model": PROMPTED,
        "pooling": {"include_prompt": False},
        "transformer": {"max_seq_length": 40},
    },
    "modern": {"backbone": "modernbert", "pooling": {"pooling_mode": "cls"}},
}
"""The current version saves these."""
OLD = {
    "labse": {"flags": ["cls_token"], "dense": 32, "normalize": True, "pickled": True},
    "joined": {"flags": ["lasttoken", "mean_tokens", "max_tokens"], "dense": 8},
    "lower-cased": {"do_lower_case": True, "prompt": "Query: ", "max_seq_length": 16},
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Maps each name to a folder, and to its published vectors of `TEXTS`."""
    root, asked = tmp_path_factory.mktemp("encoders"), {}
    for kind in ("bert", "roberta", "modernbert"):
        save_backbone(root / kind, kind, head=False)
    for name, keys in NEW.items():
        backbone = str(root / keys.get("backbone", "bert"))
        asked[str(root / name)] = {"pooling": {}} | keys | {"backbone": backbone}
    for name, keys in OLD.items():
        folder = add_modules(save_backbone(root / name, vocabulary=CASED), **keys)
        write_json(folder / "tokenizer_config.json", {"do_lower_case": False})
        asked[str(folder)] = None
    found = published_vectors(TEXTS, asked)
    return {Path(name).name: (Path(name), np.array(found[name])) for name in asked}


def cosines(vectors):
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit @ unit.T


@pytest.mark.parametrize("name", [*NEW, *OLD])
def test_vectors_are_the_published_ones(encoders, name):
    folder, published = encoders[name]
    model = keblm_ray.load(folder)
    np.testing.assert_allclose(model.embed(TEXTS), published, atol=2e-5)
    assert model.width == published.shape[1]


def test_links_use_them_though_the_encoders_share_a_backbone_and_a_cache(encoders, tmp_path):
    (names := tmp_path / "names.tsv").write_text(f"R1\t{NAMES[1]}\n")
    for name in ("mean", "max", "weightedmean", "stacked", "prompted", "labse"):
        folder, published = encoders[name]
        [[found]] = keblm_ray.load(folder).link(NAMES[:1], names)
        assert found.score == pytest.approx(cosines(published)[0, 1], abs=1e-5), name


def test_the_command_writes_them_and_another_pooling_is_bare(keblm, encoders):
    folder, published = encoders["stacked"]
    Path("in.txt").write_text("".join(f"{name}\n" for name in NAMES))
    keblm("embed", f"file://{folder}", "in.txt", "--out", "own.npy")
    np.testing.assert_allclose(np.load("own.npy"), published[:3], atol=2e-5)
    keblm("embed", str(folder), "in.txt", "--out", "bare.npy", "--pooling", "first")
    np.testing.assert_allclose(np.load("bare.npy"), encoders["cls"][1][:3], atol=2e-5)


def test_texts_are_cut_where_the_encoder_says_with_its_prompt(encoders):
    def is_cut(name, words, max_length=1000):
        saved = SavedModel.from_pretrained(str(encoders[name][0]))
        encoder = saved.load(torch.nn.Identity(), torch.device("cpu")).encoder()
        return encoder.is_cut(["big " * count for count in words], saved.pooling, max_length)

    assert is_cut("normalized", [0, 10, 11]) == [False, False, True]
    assert is_cut("prompted", [11, 12]) == [False, True]  # Its prompt has seven tokens.
    assert is_cut("prompted", [3, 4], max_length=5) == [False, True]


def test_exports_give_the_published_vectors(encoders, tmp_path):
    names = ["normalized", "stacked", "truncated", "reversed", "unpooled-prompt", "lower-cased"]
    for name in names:
        keblm_ray.load(encoders[name][0]).export(tmp_path / name / "model", int8=name == "stacked")
    found = published_vectors(TEXTS, {str(tmp_path / name / "model"): None for name in names})
    for name, vectors in zip(names, found.values(), strict=True):
        folder, published = tmp_path / name / "model", encoders[name][1]
        np.testing.assert_allclose(vectors, published, atol=2e-5, err_msg=name)
        np.testing.assert_allclose(keblm_ray.load(folder).embed(TEXTS), published, atol=2e-5)

        program = (folder / "README.md").read_text().split("```python\n")[-1].partition("```")[0]
        program = program.replace('["renal cyst", "kidney stone"]', repr(TEXTS))
        exec(program.replace('"model', f'"{folder}'), names_in_card := {})
        np.testing.assert_allclose(names_in_card["answer"], published, atol=1e-4, err_msg=name)
    config = json.loads(
        (tmp_path / "unpooled-prompt/model/config_sentence_transformers.json").read_text()
    )
    assert config["prompts"] == PROMPTS["prompts"]


def edit(file, change):
    write_json(file, change(json.loads(Path(file).read_text())))


def with_keys(**keys):
    return lambda config: config | keys


def with_module(place, type):
    return lambda listed: [*listed[:place], {"path": "x", "type": type}, *listed[place:]]


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("modules.json", with_module(1, "sentence_transformers.models.LSTM"), "models.LSTM"),
        ("modules.json", with_module(1, "sentence_transformers.models.Dense"), "Dense.*place"),
        ("modules.json", with_module(3, "sentence_transformers.models.Router"), "Router"),
        ("modules.json", with_module(2, "pylate.models.Dense.Dense"), "pylate.models.Dense"),
        ("modules.json", lambda listed: listed[:1], "no module Pooling"),
        ("modules.json", lambda x: [x[0] | {"path": "0_BERT"}, *x[1:]], "Transformer in 0_BERT"),
        ("modules.json", lambda x: [x[0], x[1] | {"path": "../1_Pooling"}], "modules.json of"),
        ("modules.json", lambda x: [x[0], x[1] | {"path": "9_Pooling"}], "9_Pooling/config.json"),
        ("modules.json", lambda listed: [], "modules.json of"),
        ("1_Pooling/config.json", with_keys(pooling_mode="median"), "Pooling with the mode median"),
        ("1_Pooling/config.json", with_keys(pooling_mode_new=True), "pooling_mode_new"),
        ("1_Pooling/config.json", with_keys(pooling_mode_max_tokens=True), "2_Dense of .* damaged"),
        ("1_Pooling/config.json", list, "1_Pooling/config.json of .* damaged"),
        ("2_Dense/config.json", with_keys(activation_function="this.Tanh"), "Dense.*this.Tanh"),
        ("2_Dense/config.json", with_keys(module_input_name="token_embeddings"), "Dense.*token"),
        ("sentence_bert_config.json", with_keys(transformer_task="fill-mask"), "fill-mask"),
        ("sentence_bert_config.json", with_keys(config_args={"num_hidden_layers": 1}), "layers"),
        ("sentence_bert_config.json", with_keys(max_seq_length=2), "max_seq_length 2"),
        ("config_sentence_transformers.json", with_keys(model_type="SparseEncoder"), "Sparse"),
        ("config_sentence_transformers.json", with_keys(default_prompt_name="other"), "damaged"),
        ("config_sentence_transformers.json", with_keys(prompts={"query": "[SEP]"}), "special"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(project, file, change, named):
    folder = add_modules(project.folder / "backbone", dense=8, prompt="query: ")
    edit(folder / file, change)
    with pytest.raises(InputError, match=named):
        keblm_ray.load(folder)


def test_an_encoder_without_a_backbone_is_refused_by_its_module(tmp_path):
    static = {"path": "", "type": "sentence_transformers.models.StaticEmbedding"}
    write_json(tmp_path / "static/modules.json", [static])
    with pytest.raises(InputError, match="StaticEmbedding"):
        keblm_ray.load(tmp_path / "static")


class MakesAFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return Path.mkdir, (self.folder,)


def test_a_dense_layers_file_runs_no_code(project):
    folder = add_modules(project.folder / "backbone", dense=8, pickled=True)
    weights = {"linear.weight": MakesAFolder(project.folder / "made")}
    torch.save(weights, folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(InputError, match=r"2_Dense of .* damaged"):
        keblm_ray.load(folder)
    assert not (project.folder / "made").exists()
