"""Inference without the libraries, against the model that they load."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from keblm_ray.errors import InputError
from keblm_ray.model.fused import padded_fusion_weights
from keblm_ray.model.huggingface import inspect_backbone
from keblm_ray.model.loader import SavedModel, find_backbone
from keblm_ray.model.weights import TorchBackbone
from keblm_ray.pretrain.publish import publish_model
from tests.backbones import save_backbone
from tests.project import CPU, Project, padded

TEXTS = ["big kidney", "", "liver " * 99, "Small heart"]


def assert_agrees(folder, is_plain_torch=True):
    """Also the second time, when the backbone is remembered."""
    for _ in range(2):
        saved = SavedModel.from_pretrained(str(folder))
        ours = saved.load(torch.nn.Identity(), CPU)
        assert isinstance(ours.model, TorchBackbone) == is_plain_torch
        on_their_path = type(saved)(**vars(saved) | {"backbone": padded(saved.backbone)})
        theirs = on_their_path.load(torch.nn.Identity(), CPU)
        tokenizer = saved.backbone.tokenizer
        assert tokenizer == inspect_backbone(saved.backbone.name).tokenizer
        pairs = tokenizer.frame([tokenizer.pieces(["big kidney", "small heart"])])
        with torch.no_grad():
            for batch in (tokenizer(TEXTS, 99), pairs):
                torch.testing.assert_close(ours(batch), theirs(batch), atol=1e-4, rtol=0)
    return ours, theirs


@pytest.mark.parametrize(
    "model_type",
    ["albert", "bert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta"],
)
def test_a_fused_model_and_its_weights_on_the_adapters(tmp_path, monkeypatch, model_type):
    project = Project.create(tmp_path, model_type)
    publish_model(project.finished())
    monkeypatch.setattr("keblm_ray.model.layer.CPU_ROWS", 16)
    ours, theirs = assert_agrees(project.out)
    batch = ours.backbone.tokenizer(TEXTS, 99)
    expected = padded_fusion_weights(theirs.model, theirs.adapters, batch)
    torch.testing.assert_close(ours.fusion_weights(batch), expected, atol=1e-4, rtol=0)


def change_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("options", [{"head": False}, {"safetensors": False}])
def test_backbones_as_they_are_published(tmp_path, options):
    assert_agrees(save_backbone(tmp_path / "b", **options))


def test_old_names_in_half_precision(tmp_path):
    file = save_backbone(tmp_path / "b") / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight.half()
        for name, weight in safetensors.torch.load_file(file).items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(48)[None]
    safetensors.torch.save_file(old, file, {"format": "pt"})
    assert_agrees(file.parent)


@pytest.mark.parametrize(
    ("keys", "is_plain_torch"),
    [
        ({"num_hidden_layers": 1}, True),
        ({"hidden_act": "relu", "layer_norm_eps": 0.1}, True),
        ({"hidden_act": "mish"}, False),
    ],
)
def test_a_changed_folder_is_looked_at_again(tmp_path, keys, is_plain_torch):
    folder = save_backbone(tmp_path / "b")
    SavedModel.from_pretrained(str(folder))
    change_config(folder, **keys)
    assert_agrees(folder, is_plain_torch)


def test_the_cache_does_not_vouch_for_a_copy_whose_name_hides_its_type(tmp_path):
    folder = save_backbone(tmp_path / "bert")
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    assert find_backbone(str(folder)).model_type == "bert"
    with pytest.raises(InputError, match="neither a model folder nor"):
        find_backbone(str(shutil.copytree(folder, tmp_path / "q")))


def test_weights_in_several_files_go_through_the_library(tmp_path):
    folder = save_backbone(tmp_path / "b")
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    assert_agrees(folder, is_plain_torch=False)


def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(tmp_path, monkeypatch):
    folder = save_backbone(tmp_path / "b")
    SavedModel.from_pretrained(str(folder))
    [file] = (tmp_path / "cache/backbones").glob("*.json")
    file.write_bytes(file.read_bytes()[:99])
    assert_agrees(folder)
    for unusable in (str(file / "below-a-file"), "nosuch://cache"):
        monkeypatch.setenv("KEBLM_CACHE", unusable)
        assert_agrees(folder)


def test_an_adapter_may_be_named_as_a_list_numbers_its_items(project):
    publish_model(project.finished("adapters={'0': {objective: synonyms, batch_size: 16}}"))
    assert_agrees(project.out)
