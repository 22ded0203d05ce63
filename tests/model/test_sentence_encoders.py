"""A sentence encoder gives the vectors that sentence-transformers gives, or is refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.model.loader import SavedModel
from keblm_ray.objectives.losses import info_nce
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.tasks.linking import Linking
from tests.backbones import CASED, save_backbone
from tests.model.encoders import add_modules, published_vectors, write_json
from tests.project import CONTRASTIVE
from tests.releases.record import unpack
from tests.tasks.corpora import write_ratings, write_tasks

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


def test_evaluate_and_compare_score_them(keblm, encoders):
    write_ratings(Path())
    rows = [line.split(",") for line in Path("ratings.csv").read_text().splitlines()[1:]]
    Path("similarity.yaml").write_text("task: similarity\ndev: ratings.csv\ntest: ratings.csv\n")
    expected = {}
    for name in ("unpooled-prompt", "stacked"):
        model = keblm_ray.load(encoders[name][0])
        first, second = (torch.tensor(model.embed(row[side] for row in rows)) for side in (0, 1))
        similarity = torch.cosine_similarity(first, second)
        expected[name] = spearmanr(similarity, [float(row[2]) for row in rows]).statistic
    ours, theirs = (str(encoders[name][0]) for name in expected)
    printed = json.loads(keblm("evaluate", "similarity.yaml", "--model", ours).out)
    keblm("compare", "similarity.yaml", "--model", ours, "--baseline", theirs, "--out", "both")
    [score] = json.loads(Path("both/comparison.json").read_text())["scores"]
    found = printed["test"]["spearman"], score["model"], score["baseline"]
    own, other = expected.values()
    assert found == pytest.approx((own, own, other), abs=2e-3)
    assert abs(own - other) > 5e-3


def test_fine_tuning_trains_the_vectors_that_the_model_then_gives(keblm, encoders, monkeypatch):
    write_tasks(Path())
    folder, published = encoders["lower-cased"]
    start, trained_on, loss = keblm_ray.load(folder), [], Linking.multi_similarity
    batches, batch = [], Linking.batch
    monkeypatch.setattr(Linking, "batch", lambda *given: batches.append(given[1]) or batch(*given))
    monkeypatch.setattr(
        Linking, "multi_similarity", lambda *given: trained_on.append(given[1]) or loss(*given)
    )
    command = (
        "finetune",
        "linking.yaml",
        "--model",
        str(folder),
        "pooling=null",
        "dropout=0",
        "--out",
    )
    keblm(*command, "tuned", "steps=2")
    np.testing.assert_allclose(trained_on[0].detach(), start.embed(batches[0]), atol=1e-5)
    moved = keblm_ray.load("tuned").embed(TEXTS) - published
    assert 1e-3 < np.linalg.norm(moved) / np.linalg.norm(published) < 1

    keblm(*command, "same", "steps=1", "lr=1e-12")
    np.testing.assert_allclose(keblm_ray.load("same").embed(TEXTS), published, atol=2e-5)


@pytest.mark.usefixtures("one_worker", "without_ray")
def test_pretraining_starts_from_them_and_trains_what_the_model_then_gives(keblm, project):
    keys = {"dense": 8, "normalize": True, "prompt": "query: "}
    start = keblm_ray.load(add_modules(Path("backbone"), ["max_tokens"], **keys))
    adapters = "adapters={synonyms: {objective: synonyms, batch_size: 16, steps: 2, lr: 0.03}}"
    keblm("run", "recipe.yaml", overrides := "method=contrastive", adapters, "consolidate={}")
    stage = project.plan(overrides, adapters, "consolidate={}").adapters[0]
    shutil.rmtree("backbone")

    model, texts = keblm_ray.load("runs/recipe"), [*NAMES, "big kidney"]
    batch = stage.objective.vector_batch(texts, np.array([0, 0, 1, 1]), stage.backbone.tokenizer)
    losses = []
    for each in (start, model):
        vectors = torch.tensor(each.embed(texts))
        assert vectors.norm(dim=1) == pytest.approx([1] * 4)
        losses.append(info_nce(vectors, torch.tensor([0, 0, 1, 1]), stage.objective.scale).item())
        optimized = stage.objective.loss(each._network.fused, torch.nn.Identity(), batch)
        assert optimized.item() == pytest.approx(losses[-1], abs=1e-5)
    assert abs(losses[0] - losses[1]) > 1e-4
    assert model.width == 8


def test_a_model_from_an_encoder_that_only_normalizes_still_says_mean(project):
    add_modules(project.folder / "backbone", normalize=True, max_seq_length=12)
    publish_model(project.finished(*CONTRASTIVE))
    assert json.loads((project.out / "model/manifest.json").read_text())["pooling"] == "mean"
    vectors = keblm_ray.load(project.out).embed(["big " * 10, "big " * 10 + "eye"])
    np.testing.assert_allclose(cosines(vectors), vectors @ vectors.T, atol=1e-6)
    np.testing.assert_allclose(*vectors, atol=1e-6)


def test_a_run_of_format_2_goes_on_with_the_pooling_that_it_read(tmp_path):
    project = unpack("format-2-contrastive", tmp_path)
    add_modules(shutil.copytree(tmp_path / "backbone", tmp_path / "dense"), dense=8)
    keys = "backbone=dense", "method=contrastive", "adapters={a: {objective: synonyms}}"
    assert project.plan(*keys).final.pooling == "mean"
    assert replace(project, run="new").plan(*keys).final.pooling == "published"


def test_a_tagger_does_not_need_the_modules(keblm):
    write_tasks(Path())
    edit(add_modules("backbone") / "modules.json", with_module(1, "lab.Splade"))
    keblm("finetune", "tagging.yaml", "--model", "backbone", "--out", "tagger", "steps=1")
    assert keblm_ray.load("tagger").task == "tagging"
    command = "finetune", "linking.yaml", "--model", "backbone", "--out", "linker"
    assert "lab.Splade" in keblm(*command, status=2).err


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
