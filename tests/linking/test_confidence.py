import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest

import keblm_ray
from keblm_ray.linking.calibration import Calibration, logistic_regression
from tests.ontology import term_id


def on_dev(confidences, right):
    outcomes = sorted(zip(confidences.tolist(), right.tolist(), strict=True), reverse=True)
    return Calibration(fitted_on="dev", examples=len(right), weights=[], outcomes=outcomes)


@pytest.mark.parametrize("seed", range(4))
def test_the_regression_reaches_the_optimum_of_its_prior(seed):
    """Some targets are probabilities. With the last seed, one feature separates the others."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(300), rng.normal(0.9, [0.01, 1, 5], (300, 3)), np.zeros(300)])
    y, counts = 1.0 * (x[:, 2] + rng.normal(0, 3 - seed, 300) > 0), rng.uniform(0.1, 2, 300)
    y[:20] = 0.96
    weights = logistic_regression(x, y, counts)
    errors = counts * (1 / (1 + np.exp(-x @ weights)) - y)
    mean, spread = x[:, 1:4].mean(0), x[:, 1:4].std(0)
    gradient = errors @ ((x[:, 1:4] - mean) / spread) + weights[1:4] * spread
    intercept = weights[0] + weights[1:4] @ mean
    np.testing.assert_allclose(
        [*gradient, errors.sum() + 0.01 * intercept, weights[4]], 0, atol=1e-6
    )


@pytest.mark.parametrize("wanted", [0.9, 0.95, 0.98])
def test_a_threshold_from_dev_gives_new_mentions_the_precision(wanted):
    """The confidences are too high, as a poor model's may be."""
    rng = np.random.default_rng(0)
    confidences = rng.beta(6, 1, (2, 20_000)).round(3)
    right = rng.random(confidences.shape) < confidences**1.5
    threshold = on_dev(confidences[0], right[0]).threshold(wanted)
    assert right[1][confidences[1] >= threshold].mean() == pytest.approx(wanted, abs=0.01)


def test_a_perfect_dev_accepts_neither_a_guess_nor_on_too_little_evidence():
    confidences = np.linspace(0.01, 0.99, 99)
    calibration = on_dev(confidences, np.ones(99, bool))
    assert 0.5 < calibration.threshold(0.95) <= 0.51
    assert not calibration.can_accept(0.99)


@pytest.mark.parametrize("has_synonyms", [True, False])
def test_without_dev_the_dictionary_calibrates_and_says_so(keblm, has_synonyms):
    rows = "K1,big kidney\nH2,small heart\nA3,sore rib\nB4,sore rib\nP5,her2+\n"
    Path("few.csv").write_text(f"concept_id,name\n{rows}")
    files = ["--dictionary", "few.csv", *(["--dictionary", "terms.obo"] if has_synonyms else [])]
    mentions = {
        "HER2+": "accept",
        "HER2-": "review",
        "sore rib": "review",
        "qzxwvj": "none",
        "": "none",
    }
    out, err = keblm("link", "backbone", *files, "--decide", *mentions)
    found = {each["mention"]: each for each in map(json.loads, out.splitlines())}
    assert {mention: each["decision"] for mention, each in found.items()} == mentions
    assert found["sore rib"]["confidence"] == pytest.approx(1 / 3 if has_synonyms else 1 / 2)
    assert ("own synonyms, held out" if has_synonyms else "too few synonyms") in err

    out, err = keblm("link", "backbone", *files, "--accept-at", "0.99", "HER2+")
    assert json.loads(out)["decision"] == "review"
    assert "nothing is accepted" in err


def test_a_synonym_is_not_found_as_itself(project):
    """The names are random, so a held-out one says nothing of its concept."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=9)) for _ in range(401)]
    rows = "".join(f"C{n // 2},{word}\n" for n, word in enumerate(words[:400]))
    (file := project.folder / "d.csv").write_text(f"concept_id,name\n{rows}")
    [link] = keblm_ray.load(project.folder / "backbone").decide([words[400]], file)
    assert link.confidence < 0.1


def test_a_spreadsheet_gets_new_columns_only_on_request(keblm):
    Path("in.csv").write_text("term,n\nbig kidney,1\n,2\n肾,3\nsore rib,4\n")
    Path("more.csv").write_text("concept_id,name\nZ1,sore rib\n")
    files = "--dictionary", "terms.obo", "--dictionary", "more.csv"
    command = "link", "backbone", *files, "--csv", "in.csv", "--column", "term", "--top", "2"
    plain, decided = keblm(*command), keblm(*command, "--decide")
    before, after = (list(csv.reader(io.StringIO(each.out))) for each in (plain, decided))
    assert [row[:8] for row in after] == before
    assert after[0][8:] == [
        f"term_{x}" for x in ("label", "label_2", "ties", "confidence", "decision")
    ]
    assert [after[1][2], after[1][8], *after[1][10:]] == [
        term_id(0, 0),
        "Enlarged renal",
        "0",
        "0.960",
        "accept",
    ]
    assert [row[10:] for row in after[2:]] == [
        ["", "", ""],
        ["0", "0.000", "none"],
        ["1", "0.500", "review"],
    ]
    assert "In 1 of the rows, several concepts tie" in plain.err
    assert "Accepted: 1. To review: 1. Without a likely concept: 1." in decided.err
