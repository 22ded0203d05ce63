"""Definitions as papers and clinical notes write them."""

import random
import textwrap
import time

import pytest

from keblm_ray.linking.abbreviations import Abbreviations, Guess, Resolved, resolve
from keblm_ray.linking.candidate import Link
from keblm_ray.linking.definitions import find_definitions
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.sources.dictionaries import name_source


def pairs(text):
    found = find_definitions(text)
    for short, long, short_at, long_at in found:
        assert (text[slice(*short_at)], text[slice(*long_at)]) == (short, long)
    return [(short, " ".join(long.split())) for short, long, _, _ in found]


@pytest.mark.parametrize(
    "marked",
    [
        "Ten adults had <aplastic anemia> ({AA}).",
        "We screened for <hereditary hemochromatosis> ({HH}).",
        "He had <hemochromatosis> ({HH}).",
        "A <stable severe sickle syndrome> ({SSSS}).",
        "An acute <abdominal aortic aneurysm> ({AAA}) burst.",
        "A dose of <didanosine> ({DDI}).",
        "Hx of <hypertension> ({HTN}), on meds",
        "We scanned <mitral stenosis> [{MS}] twice.",
        "Adults with {MS} (<mitral stenosis>) took part.",
        "Adults with {MS} [<mitral stenosis>; n = 4] took part.",
        "s/p {CABG} (<coronary artery bypass graft surgery>) in 2019",
        "{HTN} (<hypertension>)",
        "A valve lesion (<mitral stenosis>, {MS}) was seen.",
        "A valve lesion (<mitral stenosis> [{MS}]) was seen.",
        "pt w/ <mitral stenosis>({MS})",
        "pt w/ <mitral stenosis> ( {MS} )",
        'The "<mitral stenosis>" ("{MS}") arm',
        "Those with <aplastic anemia> ({AA}; n = 12) did well.",
        "Those with <aplastic anemia> ({AA}, n=12) did well.",
        "In <myotonic dystrophy> ({DM}, MIM 160900) it is so.",
        "The disease <myotonic dystrophy> ({DM})",
        "Known <diabetes mellitus type 2> ({T2DM}).",
        "Known <type II diabetes mellitus> ({T2DM}).",
        "Serious <adverse events> ({AEs}) were rare.",
        "Given <5-fluorouracil> ({5-FU}).",
        "Given <1-methyl-4-phenyl-1,2,3,6-tetrahydropyridine> ({MPTP}).",
        "Raised <tumor necrosis factor alpha> ({TNF-\u03b1}).",
        "Cisplatin-induced <acute kidney injury> ({AKI}).",
        "On anti-<tumor necrosis factor> ({TNF}) drugs",
        "Has <non-small cell lung cancer> ({NSCLC}).",
        "Has <Parkinson's disease> ({PD}).",
        "Has <von Hippel-Lindau disease> ({VHL}).",
        "Has <Sjo\u0308gren syndrome> ({SS}).",
        "Has <Guillain\u2013Barré syndrome> ({GBS}).",
        "Has <St. Louis encephalitis> ({SLE}).",
        "Has <methicillin-resistant S. aureus> ({MRSA}).",
        "C/o <shortness of breath> ({SOB}) at night",
        "After <in vitro fertilization> ({IVF}).",
        "An <intravenous> ({IV}) line",
        "Has <pulmonary oedema> ({PO}).",
        "HISTORY OF <CONGESTIVE HEART FAILURE> ({CHF}).",
        "Ten adults had <aplastic\nanemia> ({AA}).",
        "Ten adults had <aplastic\r\nanemia>\r\n({AA}).",
        "He has {COPD} (<chronic obstructive\npulmonary disease>).",
        "Problems:\n- asthma\n- <anemia> ({AA})",
        "Half had asthma\n\n<anemia> ({AA}) was rare.",
    ],
)
def test_a_definition_has_its_whole_long_form(marked):
    short, long = (marked[marked.index(a) + 1 : marked.index(b)] for a, b in ("{}", "<>"))
    text = marked.translate(dict.fromkeys(map(ord, "{}<>")))
    assert pairs(text) == [(short, " ".join(long.split()))]


@pytest.mark.parametrize(
    "text",
    [
        *("stroke (TIA, SAH)", "seizures (SE, GTCS)", "seizures (SE; GTCS)", "sepsis (SS and SE)"),
        *("seizures (SE/GTCS)", "seizures [SE, GTCS, etc.]", "seizures (SE, absences)"),
        *("Half had a fever. Malaria (FM)", "had fever. malaria (FM)", "fever.Malaria (FM)"),
        *("Had fever\n\nMalaria (FM)", "fever; malaria (FM)", "fever, malaria (FM)"),
        *("Low in vitamin D. Malaria (VDM)", "- fever\n- malaria (FM)", "MS\n\n(mitral stenosis)"),
        *("He has MS. (Mitral stenosis is not seen.)", "colorectal cancer (FAP)"),
        *("potassium (PO)", "bisoprolol daily (BID)", "ivermectin (IV)", "prednisone (PRN)"),
        *("fibrinogen 2 (Fig. 2)", "a tabled list (Table I)", "leg fracture (left)"),
        *("leg effusion at the foot (Left)", "osteoporosis (OR, 2.3)", "anemia (A)"),
        "LOWER EXTREMITY FRACTURE (LEFT)",
        *("MI (mild)", "MS (mild valve stenosis)", "PE (present)", "the WD gene (WD)"),
        *("spinocerebellar ataxia (SCA1)", "()", "(AA)", "aplastic anemia (AA", ""),
    ],
)
def test_these_define_nothing(text):
    assert pairs(text) == []


TEXT = (
    "MS came first. Wilson disease (WD), mitral stenosis (MS), intravenous (IV) fluid, adverse "
    "events (AEs), an ulcer (UL), human immunodeficiency virus (HIV) and HIV nephropathy (HIVN). "
    "Later, multiple sclerosis (MS)."
)


@pytest.mark.parametrize(
    ("mention", "start", "expected"),
    [
        ("severe WD", 99, "severe Wilson disease"),
        ("WDR5 deficiency", 99, "WDR5 deficiency"),
        ("wd", 99, "wd"),
        ("Wilson disease (WD)", 15, "Wilson disease"),
        ("Wilson\n disease WD", 15, "Wilson disease"),
        ("AE", 99, "adverse events"),
        ("ULs", 99, "ulcer"),
        ("HIVN", 99, "human immunodeficiency virus nephropathy"),
        ("IV drug use", 99, "intravenous drug use"),
        ("stage IV cancer", 99, "stage IV cancer"),
        ("MS", 0, "mitral stenosis"),
        ("MS", 99, "mitral stenosis"),
        ("MS", len(TEXT) - 4, "multiple sclerosis"),
    ],
)
def test_a_mention_is_expanded_by_the_latest_definition(mention, start, expected):
    assert Abbreviations(TEXT).read(mention, start).text == expected


@pytest.mark.parametrize(
    ("inside", "is_guess"),
    [("FM", True), ("FM; n = 2", True), ("FM, TB", False), ("BID", False), ("II", False)],
)
def test_letters_that_do_not_fit_are_at_most_a_guess(inside, is_guess):
    short = inside.replace(";", ",").partition(",")[0]
    reading = Abbreviations(f"Malaria ({inside})", [(0, 7)]).read(short, 9)
    assert reading == (short, Guess(short, "Malaria") if is_guess else None)


def test_two_letters_of_one_word_are_a_guess_if_they_name_another_concept(tmp_path):
    names = "1,pneumonia\n2,pulmonary embolism\n2,PE\n3,dopamine\n3,DA\n4,ulcer\n5,MS"
    (tmp_path / "d.csv").write_text(f"concept_id,name\n{names}\n")
    dictionary = Dictionary.read([name_source(tmp_path / "d.csv")], True)
    text = Abbreviations("Pneumonia (PE), dopamine (DA), an ulcer (UL), mitral stenosis (MS).")
    found = resolve([text.read(short, 99) for short in ("PE", "DA", "UL", "MS")], dictionary)
    expected = {"Pneumonia": True, "dopamine": False, "ulcer": False, "mitral stenosis": False}
    assert dict(found) == expected


def test_initials_in_another_order_are_not_taken_from_two_conjuncts():
    text = "We saw hepatitis B virus (HBV) and hepatitis C (HCV)."
    assert pairs(text) == [("HBV", "hepatitis B virus")]


def test_a_guess_is_never_accepted():
    link = Link(candidates=[], confidence=0.99, decision="accept")
    assert Resolved("Malaria", is_guess=False).judged(link) == link
    guessed = Resolved("Malaria", is_guess=True).judged(link)
    assert (guessed.decision, guessed.confidence < 0.9) == ("review", True)


WORDS = "acute aortic chronic cystic hepatic hereditary renal rare septic spinal".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(5))
def test_initials_are_found_in_any_form_however_the_lines_are_wrapped(seed):
    rng, sentences, expected = random.Random(seed), [], []
    for _ in range(40):
        words = rng.choices(WORDS, k=rng.randint(2, 5))
        short, long = "".join(word[0] for word in words).upper(), " ".join(words)
        form = rng.choice(["{1} ({0})", "{1} [{0}]", "{0} ({1})", "{0} [{1}]", "{1} ({0}; n = 3)"])
        sentences.append(f"We saw {rng.choice(WORDS)} {form.format(short, long)} in them.")
        expected.append((short, long))
    text = " ".join(sentences)
    assert pairs(text) == pairs(textwrap.fill(text, rng.randint(50, 90))) == expected


def test_any_text_gives_offsets_that_hold():
    rng, pieces = random.Random(0), [*'(()[]) ,;.-\n"\u00ad\u0308½ß', *WORDS, "AA", "HR", "a", " "]
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 30)))
        pairs(text)
        Abbreviations(text, [(0, 5)]).read(text, 0)


@pytest.mark.parametrize("unit", ["(", "[(", "a (AA) ", "1-", "a" * 150 + " (AAAAAAAA) ", " "])
def test_the_time_grows_with_the_length(unit):
    start = time.process_time()
    find_definitions(unit * (20_000 // len(unit)) + "a (AA)")
    assert time.process_time() - start < 5
