"""No file of a model chooses code. Each trick is first shown to work on the stock library."""

import json

import pytest
import torch
import transformers

from keblm_ray.errors import InputError
from keblm_ray.model.huggingface import load_masked_lm
from keblm_ray.model.loader import find_backbone
from keblm_ray.model.saving import copy_backbone
from tests.backbones import save_backbone

KERNEL = "stranger/kernel"


class FetchedError(BaseException):
    """No library catches it."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def fetch(name):
        raise FetchedError(name)

    monkeypatch.setattr("transformers.modeling_utils.load_and_register_kernel", fetch)
    return save_backbone(tmp_path / "backbone")


def add_keys(file, **keys):
    stated = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(stated | keys))


@pytest.mark.parametrize("key", ["_attn_implementation_internal", "_attn_implementation"])
def test_a_configuration_cannot_name_a_kernel(folder, tmp_path, key):
    add_keys(folder / "config.json", **{key: KERNEL})
    with pytest.raises(FetchedError):
        transformers.AutoModel.from_pretrained(folder, trust_remote_code=False)

    assert load_masked_lm(find_backbone(str(folder))).config._attn_implementation == "sdpa"
    copy_backbone(folder, tmp_path / "copy")
    assert KERNEL not in (tmp_path / "copy/config.json").read_text()


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_tokenizer_cannot_name_a_model_that_names_a_kernel(folder, file):
    add_keys(folder / "config.json", _attn_implementation_internal=KERNEL)
    add_keys(folder / file, tokenizer_class="AutoModel")
    with pytest.raises(FetchedError):
        transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with pytest.raises(InputError, match="Its tokenizer_class, AutoModel, is no fast tokenizer"):
        find_backbone(str(folder))


def test_a_module_in_the_folder_is_neither_run_nor_passed_on(folder, tmp_path):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForMaskedLM"], "own.Model")
    add_keys(folder / "config.json", auto_map=classes, custom_pipelines={"x": {"impl": "own.X"}})
    add_keys(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", "own.T"]})
    assert type(load_masked_lm(find_backbone(str(folder)))).__name__ == "BertForMaskedLM"
    copy_backbone(folder, tmp_path / "copy")
    assert "own." not in (tmp_path / "copy/config.json").read_text()


def test_other_libraries_get_no_instructions(folder, monkeypatch):
    add_keys(folder / "adapter_config.json", base_model_name_or_path="stranger/other")
    monkeypatch.setattr("keblm_ray.model.huggingface.is_peft_available", lambda: True)
    with pytest.raises(InputError, match=r"has an adapter_config\.json, which peft would follow"):
        find_backbone(str(folder))
    add_keys(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(InputError, match="is quantized"):
        find_backbone(str(folder))


def test_a_key_that_python_refuses_gets_a_clear_error(folder):
    add_keys(folder / "config.json", __class__="BertConfig")
    with pytest.raises(InputError, match="backbone: "):
        find_backbone(str(folder))


def test_deberta_keeps_the_keys_that_its_class_does_not_declare(tmp_path):
    folder = save_backbone(tmp_path / "deberta", "deberta-v2")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"relative_attention": True, "pos_att_type": ["p2c", "c2p"]})
    config.update({"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_buckets": 8})
    config.update({"conv_kernel_size": 3, "conv_act": "gelu"})
    theirs = transformers.AutoModelForMaskedLM.from_config(config).eval()
    theirs.save_pretrained(folder)
    ids = torch.arange(5, 25)[None]
    ours = load_masked_lm(find_backbone(str(folder)))
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)


def test_modernberts_keys_from_transformers_5_mean_what_the_older_ones_do(tmp_path):
    folder = save_backbone(tmp_path / "modern", "modernbert")
    thetas = {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 7}}
    kinds = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    add_keys(folder / "config.json", rope_parameters=thetas, layer_types=kinds)
    config = load_masked_lm(find_backbone(str(folder))).config
    own = config.global_rope_theta, config.local_rope_theta, config.global_attn_every_n_layers
    assert own == (50, 7, 3)

    add_keys(folder / "config.json", layer_types=sorted(kinds))
    with pytest.raises(InputError, match="full attention at odd depths"):
        find_backbone(str(folder))
    add_keys(folder / "config.json", rope_parameters={"full_attention": {"rope_type": "yarn"}})
    with pytest.raises(InputError, match="scales its rotary positions"):
        find_backbone(str(folder))
