import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest

import keblm_ray
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.calibration_fit import (
    DEPTH,
    Example,
    calibrate,
    logistic_regression,
    thresholds,
)
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.linker import Linker, MentionPart
from keblm_ray.linking.settings import LinkerSettings
from keblm_ray.sources.dictionaries import name_source
from tests.ontology import term_id


def on_dev(confidences, right, groups=None):
    outcomes = zip(confidences.tolist(), right.tolist(), groups or range(len(right)), strict=True)
    shown = thresholds(outcomes)
    return Calibration(fitted_on="dev", examples=len(right), weights=[], thresholds=shown)


def write_names(file, concepts):
    with Path(file).open("w", newline="") as out:
        rows = ((f"C{n}", name) for n, names in enumerate(concepts) for name in names.split("|"))
        csv.writer(out).writerows([("concept_id", "name"), *rows])


class World:
    """Has concepts in families that share two words of three, and mentions that are sloppy.

    The linker is TF-IDF. One label in thirty is wrong, as in real corpora.
    """

    def __init__(self, folder):
        self.folder, self.rng = folder, random.Random(0)
        families = [f"{self.word()} {self.word()}" for _ in range(100)]
        self.names = [f"{family} {self.word()}" for family in families for _ in range(2)]
        self.linker = self.linker_of(range(len(self.names)))

    def word(self):
        return "".join(self.rng.choices("bdfghklmnprst", k=6)) + "a"

    def linker_of(self, concepts):
        rows = "".join(f"C{n},{self.names[n]}\n" for n in concepts)
        (file := self.folder / "world.csv").write_text(f"concept_id,name\n{rows}")
        dictionary = Dictionary.read([name_source(file)], True)
        return Linker(dictionary, None, LinkerSettings(True, 25, "first", 0))

    def mentions(self, count):
        for concept in self.rng.choices(range(len(self.names)), k=count):
            words = self.names[concept].split()
            if self.rng.random() < 0.5:
                place = self.rng.randrange(3)
                words[place] = words[place][: self.rng.randrange(2, 7)]
            yield " ".join(words), f"C{concept}" if self.rng.random() > 1 / 30 else "other"

    def examples(self, linker, count):
        texts, ids = zip(*self.mentions(count), strict=True)
        return [
            Example([MentionPart(text, matches)], lambda x, id=id: x.concept.concept_id == id, n)
            for n, (text, id, matches) in enumerate(
                zip(texts, ids, linker.match(texts, DEPTH), strict=True)
            )
        ]


def accepted(calibration, examples, wanted):
    least = calibration.threshold(wanted)
    return [x.is_linked_right() for x in examples if calibration.decide(x.parts, least) == "accept"]


@pytest.mark.parametrize("seed", range(4))
def test_the_regression_reaches_the_optimum_of_its_prior(seed):
    """With the last seed, one feature separates the classes."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(300), rng.normal(0.9, [0.01, 1, 5], (300, 3)), np.zeros(300)])
    y, counts = 1.0 * (x[:, 2] + rng.normal(0, 3 - seed, 300) > 0), rng.uniform(0.1, 2, 300)
    spreads, offsets = rng.uniform(0.3, 10, 5), rng.normal(0, 3, 300)
    weights = logistic_regression(x, y, counts, spreads, offsets)
    errors = counts * (1 / (1 + np.exp(-x @ weights - offsets)) - y)
    np.testing.assert_allclose(errors @ x + weights / spreads**2, 0, atol=1e-4)


@pytest.mark.parametrize("labels", [0, 600])
def test_the_precision_holds_when_a_fifth_of_the_concepts_are_missing(tmp_path, labels):
    world = World(tmp_path)
    calibration = calibrate(world.linker, world.examples(world.linker, labels) if labels else ())
    new = world.examples(world.linker_of(world.rng.sample(range(200), 160)), 1500)
    for wanted in 0.9, 0.95:
        right = accepted(calibration, new, wanted)
        assert np.mean(right) > wanted - 0.02
        assert len(right) > (0.55 if labels and wanted == 0.9 else 0.35) * len(new)


def test_a_few_labels_never_take_away_what_the_names_accept(tmp_path):
    world = World(tmp_path)
    new = world.examples(world.linker, 300)
    without = len(accepted(calibrate(world.linker), new, 0.95))
    assert without > 120
    for count in 1, 9, 50, 500:
        first, *others = world.examples(world.linker, count)
        calibration = calibrate(world.linker, [first._replace(is_right=lambda _: False), *others])
        assert len(accepted(calibration, new, 0.95)) > 0.95 * without


def test_equal_names_stay_accepted_while_chance_could_explain_the_errors(tmp_path):
    world = World(tmp_path)
    parts = map(MentionPart, world.names, world.linker.match(world.names, DEPTH))
    examples = [Example([part], lambda _, n=n: n % 14 > 0, n) for n, part in enumerate(parts)]
    assert len(accepted(calibrate(world.linker, examples), examples, 0.95)) == len(examples)


def test_many_labels_overrule_equal_names(tmp_path):
    world = World(tmp_path)
    examples = world.examples(world.linker, 400)
    examples[::3] = [example._replace(is_right=lambda _: False) for example in examples[::3]]
    assert not accepted(calibrate(world.linker, examples), examples, 0.95)


@pytest.mark.parametrize("wanted", [0.9, 0.95, 0.98])
def test_a_threshold_from_dev_gives_new_mentions_the_precision(wanted):
    """The confidences are too high, as a poor model's may be."""
    rng = np.random.default_rng(0)
    confidences = rng.beta(6, 1, (2, 20_000)).round(3)
    right = rng.random(confidences.shape) < confidences**1.5
    threshold = on_dev(confidences[0], right[0]).threshold(wanted)
    assert right[1][confidences[1] >= threshold].mean() == pytest.approx(wanted, abs=0.01)


def test_a_perfect_dev_accepts_neither_a_guess_nor_on_too_little_evidence():
    confidences, right = np.linspace(0.01, 0.99, 199), np.ones(199, bool)
    calibration = on_dev(confidences, right)
    assert 0.5 < calibration.threshold(0.95) <= 0.51
    assert not calibration.can_accept(0.995)
    repeats = on_dev(confidences, right, [n % 5 for n in range(199)])
    assert repeats.threshold(0.95) > 0.9


@pytest.mark.parametrize(
    ("concepts", "decisions"),
    [
        (
            [
                "lorazepam 0.5 mg tablet",
                "lorazepam 5 mg tablet",
                "lorazepam 2.5 mg tablet",
                "lymphocytes #",
            ],
            {
                "lorazepam .5 mg tablet": "C0",
                "lorazepam 2-5 mg tablet": None,
                "lorazepam 50 mg tablet": None,
                "lorazepam 5 g tablet": None,
                "lorazepam tablet": None,
                "lymphocytes %": None,
            },
        ),
        (
            ["acute lymphoblastic leukemia|ALL", "nitric oxide|NO", "carbon monoxide|CO", "COPD"],
            {"all": None, "no": None, "Co": None, "NO": None, "COPD": "C3", "nitric oxide": "C1"},
        ),
        (
            ["kidney disease stage 1", "kidney disease stage 4", "factor VIII deficiency"],
            {
                "kidney disease stage IV": "C1",
                "kidney disease stage V": None,
                "factor 8 deficiency": "C2",
                "factor 9 deficiency": None,
            },
        ),
        (
            ["levothyroxine 50 mg tablet", "thyroxine 50 mcg tablet"],
            {"levothyroxine 50 µg tablet": None, "thyroxine 50 µg tablet": "C1"},
        ),
        (
            ["hypothyroidism", "acute renal failure", "left to right shunt", "rib", "sore eye"],
            {
                "hyperthyroidism": None,
                "acute respiratory failure": None,
                "right to left shunt": None,
                "Acute renal failure": "C1",
                "rib": "C3",
            },
        ),
        (["asthma"], {"asthma": "C0", "eczema": None}),
    ],
)
def test_only_a_name_with_the_same_meaning_is_accepted(project, concepts, decisions):
    write_names(file := project.folder / "d.csv", concepts)
    links = keblm_ray.load(project.folder / "backbone").decide(decisions, file)
    found = [x.candidates[0].concept_id if x.decision == "accept" else None for x in links]
    assert dict(zip(decisions, found, strict=True)) == decisions


@pytest.mark.parametrize("has_synonyms", [True, False])
def test_without_dev_the_dictionary_calibrates_and_says_so(keblm, has_synonyms):
    rows = "K1,big kidney\nH2,small heart\nA3,sore rib\nB4,sore rib\nP5,HER2+ breast tumor\n"
    Path("few.csv").write_text(f"concept_id,name\n{rows}")
    files = ["--dictionary", "few.csv", *(["--dictionary", "terms.obo"] if has_synonyms else [])]
    mentions = {
        "HER2+ breast tumor": "accept",
        "HER2- breast tumor": "review",
        "sore rib": "review",
        "qzxwvj": "none",
        "": "none",
    }
    out, err = keblm("link", "backbone", *files, "--decide", *mentions)
    found = {each["mention"]: each for each in map(json.loads, out.splitlines())}
    assert {mention: each["decision"] for mention, each in found.items()} == mentions
    assert found["sore rib"]["confidence"] == pytest.approx(1 / 3 if has_synonyms else 1 / 2)
    assert ("own synonyms, held out" if has_synonyms else "too few synonyms") in err

    out, err = keblm("link", "backbone", *files, "--accept-at", "0.99", "HER2+ breast tumor")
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
