import random

import pytest
import tokenizers
import transformers

from keblm_ray.model import tokenizer as tokenizer_module
from keblm_ray.model.tokenizer import Tokenizer, WordCache
from tests.backbones import VOCABULARY
from tests.ontology import WORDS

ODD = [*" " * 12, *"\t\n\r\0\x1c\xa0\u2003\u200b\u0301\ufffd.-#éİΣ腎😀A1", "[MASK]", "x" * 101]


def library(tmp_path, **settings):
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCABULARY, "é", "A", "腎", "ß"]))
    return transformers.BertTokenizerFast(
        str(tmp_path / "vocab.txt"), split_special_tokens=True, **settings
    )


def assert_same_tokens(theirs, texts, max_length):
    ours = Tokenizer(theirs.backend_tokenizer.to_str(), len(theirs), 4, (), 512)(texts, max_length)
    expected = theirs(texts, truncation=True, max_length=max_length).input_ids
    assert ours.lengths.tolist() == list(map(len, expected))
    assert ours.ids.tolist() == [id for text in expected for id in text]


@pytest.mark.parametrize("seed", range(30))
def test_random_texts_get_the_librarys_tokens(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(tokenizer_module, "MAX_WORDS", 50)
    theirs = library(tmp_path, do_lower_case=seed % 2 == 0)
    assert WordCache.is_exact_for(theirs.backend_tokenizer)
    for count in (1, 3, 40, 40):
        texts = ["".join(rng.choices(ODD + WORDS[:9], k=rng.randrange(25))) for _ in range(count)]
        assert_same_tokens(theirs, texts, rng.choice([3, 8, 512]))
    assert_same_tokens(theirs, ["", " "], 8)


@pytest.mark.parametrize(("token", "is_exact"), [("nephron", True), ("big kidney", False)])
def test_only_an_added_token_that_spans_words_needs_the_whole_text(tmp_path, token, is_exact):
    theirs = library(tmp_path)
    theirs.add_tokens([token])
    assert WordCache.is_exact_for(theirs.backend_tokenizer) == is_exact
    assert_same_tokens(theirs, ["a Big kidney", "the Nephrons of a nephron"], 32)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@pytest.mark.parametrize("unit", ["kidney,", "big kidney ", "x", " " * 999 + "liver"])
def test_a_very_long_text_gives_the_librarys_tokens(shared_project, model_type, unit):
    tokenizer = shared_project(model_type).plan().final.backbone.tokenizer
    library = tokenizers.Tokenizer.from_str(tokenizer.definition)
    library.enable_truncation(tokenizer.max_length)
    text = f"{unit * (50_000 // len(unit))} eye"
    assert tokenizer([text], 10_000).ids.tolist() == library.encode(text).ids
