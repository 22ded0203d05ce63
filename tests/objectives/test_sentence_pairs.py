import random
from collections import Counter

import numpy as np
import pytest

from keblm_ray.objectives.joint import FALSE, TRUE, make_pairs, split_passages
from tests.backbones import VOCABULARY
from tests.ontology import WORDS


def test_a_passage_has_a_sentence_on_each_line():
    note = "Given 2.5 mg by Dr. Lee and\nthen slept. E. coli grew.\n\nNo fever since then. Home"
    assert list(split_passages(note, 100)) == [
        "Given 2.5 mg by Dr. Lee and then slept.\nE. coli grew.\nNo fever since then.\nHome"
    ]
    assert not list(split_passages(" Stable. ", 100))


@pytest.mark.parametrize("seed", range(30))
def test_passages_lose_nothing_and_keep_to_their_size(seed, capfd):
    rng = random.Random(seed)
    parts = [
        "eye",
        "Dr.",
        "sore.",
        "No!",
        "(big",
        "rib)",
        '"',
        "é",
        "痛。",
        "İ.",
        "\n",
        "\n\n",
        "…",
    ]
    parts += ["D\u00a0.", "B\u2009.", "x" * 300]
    document = "a b " + " ".join(rng.choices(parts, k=rng.randrange(400)))
    passages = list(split_passages(document, size := rng.randrange(32, 200)))
    assert "".join("".join(passages).split()) == "".join(document.split())
    assert all(len(passage.split()) > 1 for passage in passages)
    assert all(len(passage) <= size for passage in passages[:-1])
    assert len(passages[-1]) <= 1.5 * size
    assert capfd.readouterr() == ("", "")


def pairs_of(tokenizer, passages, documents, task, max_length=48):
    rng = np.random.default_rng(0)
    batch, labels = make_pairs(passages, np.array(documents), task, tokenizer, max_length, rng)
    for text, label in zip(batch.split(np.arange(len(passages) + 1)), labels, strict=True):
        words = " ".join(VOCABULARY[id] for id in text.ids)
        first, second, _ = (part.split() for part in words.removeprefix("[CLS]").split("[SEP]"))
        assert text.segments.tolist() == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        yield first, second, label


@pytest.fixture
def tokenizer(shared_project):
    return shared_project().plan().final.backbone.tokenizer


@pytest.mark.parametrize("task", ["next", "order"])
@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_pairs_class_is_true(tokenizer, task, separator):
    """Each word occurs in one passage, and two passages make a document."""
    groups = [WORDS[start : start + 4] for start in range(0, len(WORDS), 4)] * 20
    documents = [WORDS.index(group[0]) // 8 for group in groups]
    pairs = list(pairs_of(tokenizer, [separator.join(g) for g in groups], documents, task))
    for (first, second, label), own, document in zip(pairs, groups, documents, strict=True):
        assert min(len(first), len(second)) > 0
        assert len(first + second) == 4
        if label == TRUE:
            assert first + second == own
        elif task == "order":
            assert second + first == own
        else:
            assert first == own[: len(first)]
            assert document not in {WORDS.index(word) // 8 for word in second}
    assert 0.4 < Counter(label for *_, label in pairs)[FALSE] / len(pairs) < 0.6


def test_a_long_pair_keeps_where_its_parts_meet(tokenizer):
    """With one document, no pair can be false."""
    passage = f"{' '.join(WORDS[:20])}\n{' '.join(WORDS[20:])}"
    for pair in pairs_of(tokenizer, [passage] * 8, [7] * 8, "next", max_length=9):
        assert pair == (WORDS[17:20], WORDS[20:23], TRUE)
