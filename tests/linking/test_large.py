"""The approximate search and the stale vectors of fine-tuning, against the exact search."""

import random
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import normalize

import keblm_ray
from keblm_ray.inference.model import open_linker
from keblm_ray.linking import approximate
from keblm_ray.linking.approximate import ApproximateIndex
from keblm_ray.linking.index import Index
from keblm_ray.linking.linker import Linker, candidates_of
from keblm_ray.linking.quantities import quantities
from keblm_ray.linking.stale import StaleLinker
from keblm_ray.model.encoder import Encoder
from tests.ontology import WORDS

needs_faiss = pytest.mark.skipif(sys.platform != "linux", reason="FAISS is used only on Linux")


def phrases(count, seed=0):
    rng = random.Random(seed)
    drawn = (
        " ".join([*rng.sample(WORDS, 3), rng.choice(["", "", "1", "2"])]) for _ in range(count)
    )
    return list(dict.fromkeys(map(str.strip, drawn)))


def write_dictionary(folder, count):
    rows = (f"C{number // 3},{name}\n" for number, name in enumerate(phrases(count)))
    (file := folder / "d.csv").write_text("concept_id,name\n" + "".join(rows))
    return file


@needs_faiss
def test_concepts_with_many_names_make_no_larger_batches(monkeypatch):
    monkeypatch.setattr(approximate, "MOST_PAIRS", 3000)
    torch.manual_seed(0)
    names, mentions = phrases(1000), phrases(50, seed=1)

    def vectors(texts):
        return normalize(torch.randn(len(texts), 8))

    concepts = np.arange(len(names)) % 10
    index = ApproximateIndex(pa.array(names), concepts, lambda own: lambda: vectors(own), 0.2, None)
    with patch.object(index, "_best_concepts", wraps=index._best_concepts) as scoring:
        found = index.search(mentions, vectors(mentions), 3)
    assert {len(hits) for hits in found} == {3}
    sizes = [len(call.args[1].places) for call in scoring.call_args_list]
    assert max(sizes) < 3000 + len(names) < sum(sizes) / 5


@needs_faiss
@pytest.mark.parametrize(("seed", "weight"), [(0, 0.2), (1, 0.0)])
def test_it_finds_what_the_exact_search_does_whatever_else_is_asked(monkeypatch, seed, weight):
    """A text's vector is the sum of its words', and one concept has a tenth of the names."""
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 700)
    monkeypatch.setattr(approximate, "NAMES_IN_A_LIST", 30)
    monkeypatch.setattr(approximate, "PROPOSED_AT_ONCE", 2000)
    monkeypatch.setattr(approximate, "SCORED_AT_ONCE", 700)
    monkeypatch.setattr(approximate, "MOST_PAIRS", 1000)
    torch.manual_seed(seed)
    words = dict(zip([*WORDS, "1", "2"], torch.randn(len(WORDS) + 2, 24), strict=True))

    def vectors(texts):
        return normalize(torch.stack([sum(words[word] for word in t.split()) for t in texts]))

    texts, rng = phrases(3100, seed), np.random.default_rng(seed)
    mentions, names = texts[:100], texts[100:]
    concepts = rng.integers(1000, size=len(names)) * (rng.random(len(names)) > 0.1)
    offered = pa.array([quantities(name).offered for name in names])
    given = pa.array(names), concepts, lambda block: lambda: vectors(block), weight, offered
    exact, index = Index(*given), ApproximateIndex(*given)
    hidden = [hits[0].row for hits in exact.search(mentions[:9], vectors(mentions[:9]), 1)]

    hidden += np.flatnonzero(np.isin(concepts, concepts[hidden]) & (concepts > 0)).tolist()
    found = index.search(mentions, vectors(mentions), 5, hidden)
    everything = exact.search(mentions, vectors(mentions), 1000, hidden)
    for hits, ranking in zip(found, everything, strict=True):
        exact_hits = {concepts[hit.row]: hit for hit in ranking}
        expected = [exact_hits[concepts[hit.row]] for hit in hits]
        np.testing.assert_allclose(np.array(hits)[:, 1:], np.array(expected)[:, 1:], atol=1e-5)
        assert hits == sorted(hits, key=lambda hit: -hit.rank_score)
        assert len({concepts[hit.row] for hit in hits}) == 5
        assert not {hit.row for hit in hits} & set(hidden)
    missed = [
        b[0].rank_score - a[0].rank_score > 1e-5 for a, b in zip(found, everything, strict=True)
    ]
    assert sum(missed) <= 1
    for place in range(0, 100, 10):
        [alone] = index.search([mentions[place]], vectors([mentions[place]]), 5, hidden)
        expected = [hit.rank_score for hit in found[place]]
        assert [hit.rank_score for hit in alone] == pytest.approx(expected, abs=1e-5)


@needs_faiss
@pytest.mark.parametrize(
    ("count", "hidden", "hits"), [(3, 0, 3), (9, 0, 5), (3, 302, 2), (3, 304, 0)]
)
def test_it_looks_past_a_concept_that_takes_all_proposals(count, hidden, hits):
    """The first concept's 300 names are all nearer than the one name of each other concept."""
    torch.manual_seed(0)
    query = normalize(torch.ones(1, 8))
    names = normalize(query + torch.randn(304, 8) * torch.tensor([0.01] * 300 + [1] * 4)[:, None])
    concepts = np.arange(-299, 5).clip(min=0)
    given = pa.array(["name"] * 304), concepts, lambda _: lambda: names, 0.2, None
    [found], [expected] = (
        kind(*given).search(["name"], query, count, range(hidden))
        for kind in (ApproximateIndex, Index)
    )
    assert len(found) == hits
    assert [hit.row for hit in found] == [hit.row for hit in expected]


@needs_faiss
def test_a_large_dictionarys_index_is_cached_and_mended(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("KEBLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(approximate, "FEWEST_NAMES", 300)
    file, mentions = write_dictionary(tmp_path, 400), phrases(8, seed=1)

    def link():
        with patch.object(approximate, "_spellings", side_effect=approximate._spellings) as build:
            links = keblm_ray.load(runs()).decide(mentions, file, top=1)
        return [link.candidates[0].concept_id for link in links], build.call_count

    with patch.dict("os.environ", KEBLM_EXACT_SEARCH="1"):
        exact, builds = link()
    assert [builds, link(), link()] == [0, (exact, 1), (exact, 0)]
    [codes] = tmp_path.rglob("codes.arrow")
    codes.write_bytes(codes.read_bytes()[:-200])
    assert link() == (exact, 1)
    monkeypatch.setattr("keblm_ray.linking.storage.INDEX_VERSION", approximate.VERSION + 1)
    assert link() == (exact, 1)


def test_stale_vectors_give_the_present_weights_links_from_few_names(model, tmp_path):
    with open_linker(model, write_dictionary(tmp_path, 2000), None) as opened:
        dictionary, settings = opened.linker.dictionary, opened.linker.settings
        before, mentions = opened.linker.encoder, phrases(12, seed=1)
        stale = StaleLinker(dictionary, settings, lambda: before)
        stale.link(before, mentions, 3, "none")

        torch.manual_seed(0)
        drift = torch.eye(32) + 0.02 * torch.randn(32, 32)
        after = replace(before, forward=lambda batch: before.forward(batch) @ drift, _cache={})
        with patch.object(Encoder, "vectors", autospec=True, side_effect=Encoder.vectors) as spy:
            found = stale.link(after, mentions, 3, "none")
        expected = Linker(dictionary, after, settings).link(mentions, 3, "none")
    assert sum(len(call.args[1]) for call in spy.call_args_list) < 400
    for ours, theirs in zip(found, expected, strict=True):
        [ours], [theirs] = candidates_of(ours, 1), candidates_of(theirs, 1)
        assert ours.concept_id == theirs.concept_id
        assert ours.score == pytest.approx(theirs.score, abs=1e-5)
