import csv
import random
import re
import textwrap

import pytest

from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.matcher import Matcher
from keblm_ray.linking.stems import bases_of
from keblm_ray.sources.dictionaries import name_source

NAMES = {
    "anemia": ["Anemia"],
    "hemolytic": ["Anemia, Hemolytic, Congenital"],
    "breast": ["Breast cancer"],
    "ovarian": ["Ovarian cancer"],
    "skin": ["Skin cancer"],
    "cancer": ["Cancer", "Tumor"],
    "lip": ["Cleft lip"],
    "palate": ["Cleft palate"],
    "eye": ["Abnormality of the eye"],
    "all": ["Acute lymphoblastic leukemia", "ALL"],
    "copd": ["Chronic obstructive pulmonary disease", "COPD"],
    "sclerosis": ["Multiple sclerosis", "MS"],
    "stenosis": ["Mitral stenosis"],
    "hodgkin": ["Hodgkin's lymphoma"],
    "hepatitis": ["Hepatitis"],
    "diabetes": ["Diabetes Mellitus, Type 2"],
    "dose": ["5 mg"],
    "her2+": ["HER2+"],
    "her2-": ["HER2-"],
    "asthma": ["Asthma (disorder)"],
    "sjogren": ["Sjögren syndrome"],
    "g6pd": ["Glucose-6-phosphate dehydrogenase deficiency"],
    "fever": ["Fever"],
    "pain": ["Chest pain"],
    "hypertension": ["Hypertension"],
    "pulmonary": ["Pulmonary hypertension"],
    "root": ["Disease"],
    "side": ["Left", "Left-sided"],
    "history": ["Past medical history"],
    "trigger": ["Triggered by"],
    "was": ["Wiskott-Aldrich syndrome", "WAS"],
    "plan": ["Neuroaxonal dystrophy", "PLAN"],
    "charge": ["Hall-Hittner syndrome", "CHARGE"],
    "aids": ["Acquired immunodeficiency syndrome", "AIDS"],
    "hpi": ["Hyperprolinemia I", "HPI"],
    "hers": ["Hers disease"],
    "rash": ["Rash"],
    "back": ["Back pain", "Pain, Back"],
    "eclampsia": ["Eclampsia"],
    "bowel": ["Inflammatory bowel disease", "Ulcerative colitis", "Enteritis", "Ileitis"],
    "colitis": ["Colitis, Ulcerative", "Ulcerative colitis"],
    "cold1": ["Common cold", "Cold"],
    "cold2": ["Cold sensation", "Cold"],
}


def matcher_of(folder, names):
    with (folder / "names.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(id, name) for id, synonyms in names.items() for name in synonyms]
        csv.writer(file).writerows([("concept_id", "name"), *rows])
    return Matcher(Dictionary.read([name_source(folder / "names.csv")], strip_punctuation=True))


@pytest.fixture(scope="module")
def matcher(tmp_path_factory):
    return matcher_of(tmp_path_factory.mktemp("names"), NAMES)


def marked(matcher, text, nested=False):
    return [
        (text[start:end], "|".join(concept.concept_id for concept in meaning.concepts))
        for start, end, meaning in matcher.find(text, nested)
    ]


@pytest.mark.parametrize(
    ("mention", "id"),
    [
        ("BREAST CANCERS", "breast"),
        ("tumours", "cancer"),
        ("congenital haemolytic anaemia", "hemolytic"),
        ("cancer of the breast", "breast"),
        ("eye abnormalities", "eye"),
        ("abnormal eyes", "eye"),
        ("Hodgkin lymphoma", "hodgkin"),
        ("type II diabetes mellitus", "diabetes"),
        ("diabetes mellitus, type 2", "diabetes"),
        ("asthma", "asthma"),
        ("Sjo\u0308gren\u2019s syndrome", "sjogren"),
        ("hepa\xadtitis", "hepatitis"),
        ("pulmonary\nhypertension", "pulmonary"),
        ("copd", "copd"),
        ("ALL", "all"),
        ("WAS", "was"),
        ("CHARGE", "charge"),
        ("RASHES", "rash"),
        ("ulcerative colitis", "colitis"),
        ("5mg", "dose"),
        ("HER2+", "her2+"),
        ("HER2-", "her2-"),
        ("breast and ovarian cancer", "breast|ovarian"),
        ("skin, breast, or ovarian cancers", "skin|breast|ovarian"),
        ("cleft lip and palate", "lip|palate"),
        ("glucose-6-phosphate dehydrogenase (G6PD) deficiency", "g6pd"),
    ],
)
def test_a_name_is_found_as_people_write_it(matcher, mention, id):
    assert marked(matcher, f"She was told of {mention} in May.") == [(mention, id)]


@pytest.mark.parametrize(
    "text",
    [
        "All of the disease is on the left, and all is well.",
        "The hepatic vein is open.",
        "It is a non-Hodgkin lymphoma.",
        "Give .5 mg, 0.5 mg or 2-5 mg.",
        "The HER2 test is pending.",
        "She has type 1 diabetes mellitus.",
        "It is in the chest. Pain relief was offered.",
        "MS is to call back.",
        "Give 5 mg/kg, or 5 mg / day.",
        "She had pre-eclampsia and a non Hodgkin lymphoma.",
        "Past medical history: her disease is left-sided, and triggered by stress.",
        "HPI: the charge nurse called.",
        "HE WAS SEEN, AND ALL SYSTEMS ARE WELL.",
        "Seen today.\nPLAN\nRest.\nALL: penicillin.",
        "It gives her pain, back spasms and worry.",
        "The average lap length (ALL) fell, and ALL rose again.",
    ],
)
def test_what_only_looks_like_a_name_is_not_found(matcher, text):
    assert marked(matcher, text) == []


def test_a_short_form_means_what_its_document_says(matcher):
    text = "MS in the old. Mitral stenosis (MS) is rare."
    assert marked(matcher, text) == [(name, "stenosis") for name in ("MS", "Mitral stenosis", "MS")]
    assert marked(matcher, "Multiple sclerosis. Her MS is quiet.")[1] == ("MS", "sclerosis")


def test_a_list_keeps_its_items_apart(matcher):
    assert marked(matcher, "fever and chest pain") == [("fever", "fever"), ("chest pain", "pain")]
    text = "Systems:\n- pulmonary\n- hypertension\n\nchest\n\npain"
    assert marked(matcher, text) == [("hypertension", "hypertension")]


def test_an_inverted_name_does_not_join_two_items(matcher):
    found = marked(matcher, "chest pain, back pain")
    assert found == [("chest pain", "pain"), ("back pain", "back")]
    assert marked(matcher, "Coded as pain, back in May.") == [("pain, back", "back")]
    assert marked(matcher, "diabetes mellitus, type 2 began early")[0][1] == "diabetes"


def test_a_later_definition_holds_from_there_on(matcher):
    text = "Mitral stenosis (MS). MS. Multiple sclerosis (MS). MS. " * 300
    ids = [id for mention, id in marked(matcher, text) if mention == "MS"]
    assert ids == ["stenosis", "stenosis", "sclerosis", "sclerosis"] * 300


def test_a_note_in_capitals_keeps_its_acronyms(matcher):
    found = marked(matcher, "HE WAS TREATED FOR COPD AND AIDS. FEVER WAS HIGH.")
    assert [id for _, id in found] == ["copd", "aids", "fever"]
    assert marked(matcher, "ACUTE LYMPHOBLASTIC LEUKEMIA. HIS ALL IS BACK.")[1] == ("ALL", "all")
    assert marked(matcher, "ALL") == [("ALL", "all")]


@pytest.mark.parametrize("seed", range(3))
def test_both_ways_to_split_words_agree(matcher, seed):
    """An invisible character anywhere makes the whole text take the slower way."""
    rng, pieces = random.Random(seed), [*" \n\t,-(_é½😀\xa0\x1c", "fever", "COPD", "chest pain "]
    for _ in range(100):
        text = "".join(rng.choices(pieces, k=30)) + "."
        assert matcher.find(text) == matcher.find(f"{text}\u200b")


def test_mentions_within_mentions_are_found_on_request(matcher):
    found = marked(matcher, "pulmonary hypertension", nested=True)
    assert found == [("pulmonary hypertension", "pulmonary"), ("hypertension", "hypertension")]


def test_confidence_falls_with_the_evidence(matcher):
    texts = "breast cancer", "cancers of the breast", "abnormal eyes", "cold"
    confidences = [matcher.find(text)[0].meaning.confidence for text in texts]
    assert confidences == sorted(set(confidences), reverse=True)
    assert confidences[-1] < 0.5


@pytest.mark.parametrize(
    "words",
    [
        "oedema edema",
        "diarrhoea diarrhea",
        "foetal fetal",
        "coeliac celiac",
        "leukaemias leukemia",
        "generalised generalized",
        "fibres fiber",
        "psychoses psychosis",
        "metastases metastasis",
        "carcinomata carcinoma",
        "naevi nevus",
        "emboli embolus",
        "anomalies anomaly",
        "abscesses abscess",
        "headaches headache",
        "rashes rash",
        "viruses virus",
        "vertebrae vertebra",
        "feet foot",
        "toes toe",
        "doses dose",
        "causes cause",
        "noses nose",
    ],
)
def test_spellings_and_plurals_share_a_base(words):
    first, second = words.split()
    assert bases_of(first) == bases_of(second)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_search_for_each_name(tmp_path, seed):
    """Invented words have no variants, so a regular expression finds the same."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("bdgkmptz", k=7)) for _ in range(300)]
    names = {" ".join(rng.choices(words[:12], k=rng.randint(1, 3))) for _ in range(60)}
    ids = {name: f"C{number}" for number, name in enumerate(sorted(names | set(words[20:])))}
    matcher = matcher_of(tmp_path, {id: [name] for name, id in ids.items()})
    text = " ".join(rng.choices([*words[:24], "é", "😀", "."], k=400))
    places = [
        (found.start(), found.start() + len(name), id)
        for name, id in ids.items()
        for found in re.finditer(rf"(?=\b{name}\b)", text)
    ]
    expected = []
    for start, end, id in sorted(places, key=lambda place: (place[0] - place[1], place)):
        if all(end <= first or last <= start for first, last, _ in expected):
            expected.append((start, end, id))
    found = [
        (start, end, meaning.concepts[0].concept_id) for start, end, meaning in matcher.find(text)
    ]
    assert len(found) > 50
    assert found == sorted(expected)


def test_wrapping_changes_nothing(matcher):
    text = "She has had pulmonary hypertension, breast and ovarian cancer and a cleft lip. " * 4
    for width in range(40, 80):
        assert matcher.find(textwrap.fill(text, width)) == matcher.find(text)
