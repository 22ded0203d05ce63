"""The texts are invented."""

import random
import re
import textwrap
import time
import unicodedata

import pytest

from keblm_ray.linking.segmentation import (
    find_blocks,
    find_sentences,
    find_words,
    unwrap,
    words_by_block,
)

PROSE = (
    "Mrs. Lee is a 64-year-old woman with von Willebrand disease, type 2 diabetes mellitus and "
    "COPD, who developed drug-induced pulmonary hypertension after treatment with fenfluramine. "
    "Cultures grew E. coli and methicillin-resistant Staphylococcus aureus. Echocardiography "
    "showed severe mitral regurgitation and an old inferior myocardial infarction. Her mother had "
    "early-onset Alzheimer disease and chronic hepatitis B."
)
LONG = "chronic obstructive pulmonary disease with acute exacerbation"


def parts(find, text):
    return [unwrap(text[start:end]) for start, end in find(text)]


@pytest.mark.parametrize("width", [40, 60, 70, 80, 100])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", "  \n", "\n    ", " \r\n\t", "\r\r\n"])
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_wrapped_prose_is_read_as_if_it_were_not(width, gap, case):
    text = gap.join(textwrap.wrap(case(PROSE), width))
    assert parts(find_sentences, text) == parts(find_sentences, case(PROSE))
    assert parts(find_words, text) == parts(find_words, case(PROSE))


@pytest.mark.parametrize(
    "layout",
    [
        # A slash is a break that only wraps, and a bar one that ends a block.
        "She developed pulmonary/hypertension after treatment.",
        "She developed pulmonary/hypertension",
        "pt has pulmonary/hypertension",
        "Pulmonary/hypertension was found.",
        "Severe pulmonary/hypertension.",
        "History of myocardial/infarction in 2019.",
        "She has von/Willebrand disease.",
        "shortness of/breath",
        "pulmonary/hypertension",
        "Echo: severe mitral/regurgitation, EF 35%.",
        "Stevens-/Johnson syndrome",
        "pancreatitis, chronic|alcohol withdrawal|renal colic|asthma",
        "Cardiac|chest pain|Respiratory|cough",
        "Cultures grew E./coli.",
        "She had drug-/induced hepatitis.",
        "HPI:|She developed pulmonary/hypertension after treatment.|Plan: rest",
        "HPI: She developed pulmonary/hypertension.|PMH: asthma|Allergies: penicillin",
        "Diagnoses:|pulmonary hypertension|asthma|diabetes mellitus",
        "Diagnoses:|Pulmonary hypertension|Asthma|Diabetes mellitus.",
        "Diagnoses: asthma|hypertension|diabetes.",
        "Diagnoses|asthma|hypertension",
        "DIAGNOSES|CHRONIC KIDNEY DISEASE|HEART FAILURE|GOUT",
        "hepatitis|hypertension",
        "She has the following/chest pain|heart failure|atrial fibrillation",
        "COPD|asthma|Crohn disease|gout",
        "Hepatitis A|Hypertension",
        "chest pain|shortness of breath|nausea.",
        "type 2 diabetes|chronic kidney disease|He was seen today.",
        "Type 2 diabetes mellitus|Chronic kidney disease|Congestive heart failure|She is well.",
        f"Diagnoses:|{LONG}|hypertension|asthma",
        f"Diagnoses:|{LONG.capitalize()}|Hypertension.",
        f"{LONG.capitalize()}|Hypertension|Asthma",
        f"{LONG.capitalize()}|CHF|Asthma",
        f"{LONG.upper()}|HYPERTENSION|ASTHMA",
        f"1. {LONG} and cor/   pulmonale|2. hypertension",
        f"- {LONG}, pulmonary/hypertension|- asthma",
        "- she has asthma|- hypertension",
        "• fever|• cough|* rash|(a) gout|b) acne|#anemia|-edema",
        "Pulmonary hypertension|Hypertension was first seen in May.",
        "She has the following:|asthma|hypertension",
        "She has asthma||hypertension is new.",
        "aspirin 81 mg daily|metformin 500 mg twice daily|lisinopril 10 mg",
        f"{LONG}\tactive\t2019|hypertension\tresolved\t2020",
        "He was admitted last week with poorly controlled diabetes mellitus type/2. He is well.",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_break_ends_a_block_unless_it_wraps(layout, newline):
    text = re.sub("[/|]", newline, layout)
    expected = [block.replace("/", newline) for block in layout.split("|") if block]
    assert [text[start:end] for start, end in find_blocks(text)] == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Sjo\u0308gren's", ["Sjögren", "'", "s"]),
        ("hepa\xadtitis B", ["hepatitis", "B"]),
        ("hepa\xad\r\n  titis", ["hepatitis"]),
        ("\ufeffhe\u200bpa\u200d\u2060titis\u200e \u200b.", ["hepatitis", "."]),
        ("5\xa0mg\u202fdaily", ["5", "mg", "daily"]),
        ("non\u2011Hodgkin", ["non", "-", "Hodgkin"]),
        ("\ufb01brosis", ["fibrosis"]),
        ("मधुमेह रोग", ["मधुमेह", "रोग"]),
        ("a_b m² ⚠\ufe0f", ["a", "_", "b", "m²", "⚠\ufe0f"]),
    ],
)
def test_words_stay_whole(text, words):
    assert parts(find_words, text) == words


def test_a_hyphen_that_waits_for_its_word_keeps_its_space():
    assert unwrap("drug-\n  induced pre-\nand postnatal") == "drug-induced pre- and postnatal"


def test_a_bullet_is_no_word_of_its_item():
    text = "- gout\n12. acne\n•\n(a) rash\n#anemia\n\ne. coli\n\n2.5 mg"
    words = find_words(text)
    found = [
        text[words[first][0] : words[stop - 1][1]] for first, stop in words_by_block(text, words)
    ]
    assert found == ["gout", "acne", "rash", "anemia", "e. coli", "2.5 mg"]


def test_sentences():
    text = "Dr. Lee saw E. coli\nin 2.5 ml. She has fever. Malaria is likely.\n\nPlan:\n- rest"
    first = ["Dr. Lee saw E. coli in 2.5 ml.", "She has fever.", "Malaria is likely."]
    assert parts(find_sentences, text) == [*first, "Plan:", "- rest"]
    sentence = 'She has "fever" today.'
    assert parts(find_sentences, " ".join([sentence] * 1500)) == [sentence] * 1500


@pytest.mark.parametrize("find", [find_words, find_sentences, find_blocks])
def test_every_visible_character_is_in_one_part(find):
    rng = random.Random(0)
    alphabet = [*'aB1.:-("é心😀 \t\n\r\f\xa0\xad\u0301\u200b\u2028\x1c\x00\ud800', "the ", ". A"]
    for _ in range(500):
        text = "".join(rng.choices(alphabet, k=rng.randrange(60)))
        found = find(text)
        bounds = [offset for part in found for offset in part]
        assert bounds == sorted(bounds)
        assert all(text[start:end] == text[start:end].strip() != "" for start, end in found)
        covered = {at for start, end in found for at in range(start, end)}
        left = (character for at, character in enumerate(text) if at not in covered)
        assert all(c.isspace() or unicodedata.category(c) == "Cf" for c in left)


@pytest.mark.parametrize("unit", ["a", " ", "\xad", "\r", "- ", '"a. ', "A ", "a" * 99 + "\n"])
def test_time_is_linear(unit):
    text, started = f"a{unit * (200_000 // len(unit))}!\nb", time.process_time()
    assert find_sentences(text)
    assert parts(find_words, text)
    assert unwrap(text)
    assert time.process_time() - started < 5
