"""The search, against stock vectors and scikit-learn's TF-IDF."""

import json
import random
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from transformers import AutoModel, AutoTokenizer

import keblm_ray
from keblm_ray.linking.index import Index, TfIdf, Trigrams
from tests.ontology import WORDS
from tests.stock import stock_states


def dictionary(folder, *rows, name="d.tsv"):
    (file := folder / name).write_text("".join(f"{row}\n" for row in ["concept_id\tname", *rows]))
    return file


def spelling_cosines(mentions, names):
    """A trigram that no name has counts towards a mention's length."""
    options = {"analyzer": "char_wb", "ngram_range": (3, 3)}
    vocabulary = TfidfVectorizer(**options).fit(mentions + names).vocabulary_
    vectorizer = TfidfVectorizer(**options, vocabulary=vocabulary).fit(names)
    return (vectorizer.transform(mentions) @ vectorizer.transform(names).T).toarray()


@pytest.mark.parametrize("seed", range(5))
def test_trigrams_have_scikit_learns_cosines(seed):
    rng = random.Random(seed)
    texts = [
        " ".join("".join(rng.choices("abé肾🙂 ", k=rng.randrange(12))).split()) for _ in range(40)
    ]
    mentions, names = texts[:9], texts[9:]
    blocks = [Trigrams.count(own) for own in (names[:20], names[20:], [""])]
    tf_idf = TfIdf.of(blocks)
    queries, cpu = [tf_idf(Trigrams.count(mentions))], torch.device("cpu")
    own = [next(tf_idf(each).products(queries, cpu)) for each in blocks]
    np.testing.assert_allclose(
        torch.cat(own).T, spelling_cosines(mentions, [*names, ""]), atol=1e-6
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_search_in_blocks_equals_one_over_all_names(runs, model, tmp_path, monkeypatch, seed):
    """One concept has half of the names, and so a block to itself."""
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 7 + 16 * seed)
    monkeypatch.setattr("keblm_ray.linking.index.SCORES_AT_ONCE", 150)
    monkeypatch.setattr("keblm_ray.linking.linker.HITS_AT_ONCE", 60)
    monkeypatch.setattr("keblm_ray.linking.storage.BYTES_HELD", 4000)
    rng = random.Random(seed)
    texts = list(dict.fromkeys(" ".join(rng.sample(WORDS, 3)) for _ in range(110)))
    mentions, names = texts[:10], texts[10:]
    ids = np.array([f"C{rng.randrange(1, 25) if rng.random() < 0.5 else 0}" for _ in names])
    file = dictionary(tmp_path, *map("{}\t{}".format, ids, names))

    vectors = np.stack([each[0] / each[0].norm() for each in stock_states(runs(), texts)])
    scores = list(
        zip(vectors[:10] @ vectors[10:].T, spelling_cosines(mentions, names), strict=True)
    )
    for top in (1, 3, 50):
        for (cosines, spellings), found in zip(
            scores, model.link(mentions, file, top=top), strict=True
        ):
            mixed = {
                id: 0.8 * cosines[ids == id].max() + 0.2 * spellings[ids == id].max() for id in ids
            }
            best = pytest.approx(sorted(mixed.values(), reverse=True)[:top], abs=1e-5)
            assert [mixed[each.concept_id] for each in found] == best
            for each in found:
                nearest = np.where(ids == each.concept_id, cosines, -1).argmax()
                assert each.name == names[nearest]
                assert each.label == names[list(ids).index(each.concept_id)]
                assert each.score == pytest.approx(cosines[nearest], abs=1e-5)
                assert each.rank_score == pytest.approx(mixed[each.concept_id], abs=1e-5)


def index_of(vectors, concepts):
    """Each name's text is the number of its row."""
    texts = pa.array(map(str, range(len(vectors))))
    return Index(texts, concepts, lambda block: lambda: vectors[list(map(int, block))], 0.2)


def test_the_autocast_of_training_does_not_round_the_cosines():
    """In bf16, all of these are 0.9805."""
    cosines = torch.linspace(0.979, 0.982, 8)
    index = index_of(torch.stack([cosines, (1 - cosines**2).sqrt()], 1), np.arange(8) // 2)
    with torch.autocast("cpu", torch.bfloat16):
        [hits] = index.search(["query"], torch.tensor([[1.0, 0.0]]), 4)
    assert [hit.row for hit in hits] == [7, 5, 3, 1]
    assert [hit.cosine for hit in hits] == pytest.approx(cosines[[7, 5, 3, 1]].tolist(), abs=1e-6)


@pytest.mark.parametrize("is_coarse", [True, False])
def test_the_search_reads_nothing_back_from_a_device(monkeypatch, is_coarse):
    """A meta tensor has no values, so each operation that would wait for a GPU fails on it."""
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 7)
    monkeypatch.setattr("keblm_ray.linking.index.SCORES_AT_ONCE", 15)
    monkeypatch.setattr("keblm_ray.linking.index.ROWS_IN_A_GROUP", 1)
    index = index_of(torch.randn(40, 4), np.arange(40) // 4 if is_coarse else np.arange(40))
    fields = index.best_hits(list("12345"), torch.empty(5, 4, device="meta"), 3, hidden=[2, 30])
    assert [(field.shape, field.is_meta) for field in fields] == [((5, 3), True)] * 3


@pytest.mark.parametrize("concepts", [60, 320, 335])
def test_the_best_of_many_concepts_are_those_of_a_full_sort(concepts):
    torch.manual_seed(0)
    names, queries = torch.randn(concepts, 8), torch.randn(50, 8)
    found = index_of(names, np.arange(concepts)).search(["query"] * 50, queries, 5)
    expected = np.argsort(-(queries @ names.T).numpy())[:, :5]
    assert [[hit.row for hit in hits] for hits in found] == expected.tolist()


def test_a_gpus_spare_slots_change_no_hit(monkeypatch):
    torch.manual_seed(0)
    concepts = np.random.default_rng(0).geometric(0.1, 200)
    names, queries = torch.randn(200, 4), torch.randn(9, 4)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = index_of(names, concepts).search(["query"] * 9, queries, 3)
    for hits, cosines in zip(found, (queries @ names.T).numpy(), strict=True):
        order = np.argsort(-cosines)
        _, firsts = np.unique(concepts[order], return_index=True)
        assert [hit.row for hit in hits] == order[np.sort(firsts)[:3]].tolist()


def test_concepts_with_many_names_need_one_search(model, tmp_path):
    rng = random.Random(0)
    file = dictionary(
        tmp_path, *(f"C{n % 4}\t{' '.join(rng.sample(WORDS, 3))}" for n in range(900))
    )
    with patch.object(Index, "search", autospec=True, side_effect=Index.search) as search:
        assert [len(own) for own in model.link(["big eye", "sore rib"], file)] == [4, 4]
    assert search.call_count == 1


def test_ties_are_counted_and_come_in_the_dictionarys_order(model, tmp_path, monkeypatch):
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 7)
    file = dictionary(tmp_path, "H1\tsmall heart", *(f"K{n}\tbig kidney" for n in range(40)))
    for mention in ("big kidney", "big kidneys"):
        [found] = model.link([mention], file, top=3)
        assert [(x.concept_id, x.ties) for x in found] == [("K0", 39), ("K1", 39), ("K2", 39)]
    assert model.link(["small heart"], file)[0][0].ties == 0


@pytest.mark.parametrize("minus", ["-", "−", "–"])
def test_a_sign_tells_two_names_apart(model, tmp_path, minus):
    rows = [f"N1\ther2{minus} liver", "P2\ther2+ liver", "P2\ther2 livers of the rib"]
    mentions = ["HER2+ liver", "HER2- liver", "HER2− liver", "HER2+ livers", "HER2- livers"]
    found = model.link(mentions, dictionary(tmp_path, *rows), top=1)
    assert [(x.concept_id, x.ties) for [x] in found] == [
        (id, 0) for id in ("P2", "N1", "N1", "P2", "N1")
    ]


def test_an_accent_is_equal_however_it_is_stored(model, tmp_path):
    file = dictionary(tmp_path, "A1\tsjogren", "B2\tSj\u00f6gren")
    [[best]] = model.link(["Sjo\u0308gren"], file, top=1)
    assert (best.concept_id, best.rank_score) == ("B2", 1)


def test_several_dictionaries_merge(keblm, tmp_path):
    own = dictionary(tmp_path, "XP:000000\tfat bean", "Z1\tsore throat")
    mentions = "fat bean", "sore throat", "small heart"
    out, _ = keblm(
        "link", "backbone", "--dictionary", "terms.obo", "--dictionary", str(own), *mentions
    )
    best = [json.loads(line)["candidates"][0] for line in out.splitlines()]
    assert [(each["concept_id"], each["label"]) for each in best] == [
        ("XP:000000", "Enlarged renal"),
        ("Z1", "sore throat"),
        ("XP:001001", "Hypoplastic cardiac"),
    ]


def test_the_first_candidates_do_not_depend_on_how_many_are_asked_for(model, tmp_path):
    """Many names differ only in their signs, also within a concept."""
    rng = random.Random(0)

    def text():
        return " ".join(word + rng.choice(["", "+", "-"]) for word in rng.sample(WORDS[:7], 2))

    file = dictionary(tmp_path, *(f"C{rng.randrange(120)}\t{text()}" for _ in range(300)))
    mentions = [f"{text()} s" for _ in range(200)]
    one, few, many = (
        [
            [(x.concept_id, x.name, x.ties) for x in own]
            for own in model.link(mentions, file, top=top)
        ]
        for top in (1, 5, 60)
    )
    assert one == [own[:1] for own in many]
    assert few == [own[:5] for own in many]


def test_a_concept_is_known_by_its_name_that_has_the_signs(model, tmp_path):
    file = dictionary(tmp_path, "P1\ther2+ rib", "N2\ther2 rib", "N2\ther2- rib")
    [[best]] = model.link(["her2- ribs"], file, top=1)
    assert (best.concept_id, best.name, best.ties) == ("N2", "her2- rib", 0)


def test_with_a_dictionary_that_is_given_each_answer_is_one_concept(model, tmp_path):
    file = dictionary(tmp_path, "K1\tbig kidney", "H2\tsmall heart")
    [found] = model.link(["small heart|big kidney"], file)
    assert {each.concept_id for each in found} == {"K1", "H2"}


def test_a_close_name_of_many_concepts_is_for_review(model, tmp_path):
    others = (f"A{n}\t{word} {WORDS[n - 1]}" for n, word in enumerate(WORDS))
    file = dictionary(tmp_path, *others, *(f"K{n}\tduplicated gastric liver" for n in range(9)))
    [link] = model.decide(["duplicated gastric livers"], file)
    assert link.confidence <= 1 / 9
    assert link.decision == "review"


def test_an_open_dictionary_is_not_read_again_until_it_changes(model, tmp_path):
    file = dictionary(tmp_path, "K1\tbig kidney")
    model.link([], file)
    shutil.rmtree(tmp_path / "cache")
    with patch("keblm_ray.store.Location.digest", side_effect=AssertionError):
        assert model.link(["big eye"], file)[0][0].concept_id == "K1"
    assert model.link(["big eye"], dictionary(tmp_path, "K2\tbig kidney"))[0][0].concept_id == "K2"


@pytest.mark.parametrize(
    ("stated", "pooling"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode": "mean"}, "mean"),
        ({"pooling_mode": "cls"}, "first"),
    ],
)
def test_a_plain_encoder_links_and_embeds_with_the_pooling_that_it_states(keblm, stated, pooling):
    Path("backbone/1_Pooling").mkdir()
    Path("backbone/1_Pooling/config.json").write_text(json.dumps(stated))
    stock, tokenizer = (
        AutoModel.from_pretrained("backbone"),
        AutoTokenizer.from_pretrained("backbone"),
    )
    with torch.no_grad():
        states = stock(**tokenizer(["big eye", "sore rib"], return_tensors="pt")).last_hidden_state
    vectors = states.mean(1) if pooling == "mean" else states[:, 0]
    cosine = torch.cosine_similarity(*vectors, 0)

    file = dictionary(Path(), "R1\tsore rib")
    for name in ("backbone", f"file://{Path.cwd()}/backbone"):
        [[found]] = keblm_ray.load(name).link(["big eye"], file)
        assert found.score == pytest.approx(cosine.item(), abs=1e-5)
        np.testing.assert_allclose(keblm_ray.load(name).embed(["big eye"]), vectors[:1], atol=1e-5)
    Path("in.txt").write_text("big eye\n")
    for options, expected in ([], vectors[0]), (["--pooling", "first"], states[0, 0]):
        keblm("embed", "backbone", "in.txt", "--out", "v.npy", *options)
        np.testing.assert_allclose(np.load("v.npy")[0], expected, atol=1e-5)


def test_a_damaged_statement_of_pooling_is_named(keblm):
    Path("backbone/1_Pooling").mkdir()
    Path("backbone/1_Pooling/config.json").write_text("{")
    assert "1_Pooling/config.json" in keblm("explain", "backbone", "a", status=2).err
