import json

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForMaskedLM, AutoTokenizer, GPT2Config

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import ARCHITECTURES
from keblm_ray.model.encoder import copy_masked_lm_head
from keblm_ray.model.huggingface import load_masked_lm
from keblm_ray.model.loader import build_model, find_backbone
from keblm_ray.model.saving import copy_backbone
from tests.backbones import POSITIONS, VOCABULARY, save_backbone


def tokens(backbone, text, vocabulary=VOCABULARY):
    return [vocabulary[id] for id in backbone.tokenizer([text], 512).ids[1:-1]]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logits_are_the_published_models(shared_project, model_type):
    folder = shared_project(model_type).folder / "backbone"
    backbone = find_backbone(str(folder))
    model, texts = load_masked_lm(backbone), ["big kidney", "the stiff skull is bent, and sore"]
    fused = build_model(model, torch.nn.Identity(), backbone, torch.device("cpu"), {}).eval()
    hidden = fused(backbone.tokenizer(texts, 32))

    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    published = AutoModelForMaskedLM.from_pretrained(folder)
    expected = published(inputs.input_ids, inputs.attention_mask).logits[inputs.attention_mask == 1]
    assert backbone.has_head
    torch.testing.assert_close(
        copy_masked_lm_head(model, backbone, trainable=False)(hidden), expected
    )


@pytest.mark.parametrize("model_type", ["bert", "roberta", "albert"])
def test_a_missing_head_is_noticed_and_starts_alike_each_time(tmp_path, model_type):
    folder = save_backbone(tmp_path / "b", model_type, head=False, safetensors=False)
    backbone = find_backbone(str(folder))
    assert not backbone.has_head
    first, second = (load_masked_lm(backbone).state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("model_type", "limit"), [("bert", POSITIONS), ("roberta", POSITIONS - 2)])
def test_length_limit_comes_from_the_position_table(shared_project, model_type, limit):
    backbone = find_backbone(str(shared_project(model_type).folder / "backbone"))
    assert backbone.tokenizer(["eye " * 500], 512).lengths.tolist() == [limit]


def test_a_bare_vocabulary_shows_its_case(tmp_path):
    cased = [*VOCABULARY, "Kidney", "Heart", "DNA"]
    folder = save_backbone(tmp_path / "cased", vocabulary=cased)
    assert tokens(find_backbone(str(folder)), "Kidney eye", cased) == ["Kidney", "eye"]
    assert tokens(find_backbone(str(save_backbone(tmp_path / "uncased"))), "Kidney") == ["kidney"]

    (folder / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert tokens(find_backbone(str(folder)), "Kidney", cased) == ["kidney"]


def test_published_padding_and_truncation_are_ignored(tmp_path):
    folder = save_backbone(tmp_path / "b", "electra")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert find_backbone(str(folder)).tokenizer(["eye", "eye " * 20], 40).lengths.tolist() == [
        3,
        22,
    ]


def test_a_special_tokens_spelling_stays_text(shared_project):
    backbone = find_backbone(str(shared_project().folder / "backbone"))
    assert tokens(backbone, "[SEP]") == ["[", "s", "##e", "##p", "]"]


def test_an_exported_backbone_states_its_type(tmp_path):
    """Old checkpoints leave it to the folder's name, which the model folder does not keep."""
    folder = save_backbone(tmp_path / "biobert")
    config = json.loads((folder / "config.json").read_text())
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config))
    (target := tmp_path / "exported").mkdir()
    copy_backbone(folder, target)
    assert json.loads((target / "config.json").read_text())["model_type"] == "bert"


def slow_tokenizer(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')


def more_layers(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "neither a model folder"),
        (lambda folder: (folder / "vocab.txt").unlink(), "no fast tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "does not load"),
        (lambda folder: GPT2Config().save_pretrained(folder), "is a gpt2 model"),
        (slow_tokenizer, "no fast tokenizer"),
        (more_layers, "lacks 16 weights"),
    ],
)
def test_unusable_backbones_are_refused(tmp_path, damage, message):
    damage(folder := save_backbone(tmp_path / "b"))
    with pytest.raises(InputError, match=message):
        find_backbone(str(folder))
