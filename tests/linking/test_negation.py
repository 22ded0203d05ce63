"""In these examples, [square brackets] mark what is denied and {braces} what is not."""

import random
import re
import textwrap
import time

import pytest

from keblm_ray.linking.negation import negated
from keblm_ray.linking.segmentation import Offsets

PROSE = [
    "The film shows no [pneumonia]. She denies [headache]. Her brother had {seizures}.",
    "Denies [fever], [chills], night sweats, [nausea], [vomiting] or [diarrhea].",
    "No [fever] but {cough} persists.",
    "No [fever]; {cough} for a week.",
    "She denies [chest pain] and reports {dyspnea}.",
    "Denies [fever], has {cough}.",
    "No [fever] and {cough} is better.",
    "No [fever], {cough} improving.",
    "No [fever] or [chills], mild {cough}.",
    "No [rash], [edema], or [ulcers] are present.",
    "Negative for [fever] and [chills], positive for {cough}.",
    "Positive for {cough} and negative for [fever].",
    "{Pneumonia} without [effusion].",
    "{Pneumonia} w/o [effusion], w/ {atelectasis}.",
    "{Migraine} with or without {aura}.",
    "No complaints other than {headache}.",
    "No findings except for {cardiomegaly}.",
    "No change in {headache}.",
    "No significant interval increase in the size of the {effusion}.",
    "No change in vision, [diplopia] or [tinnitus].",
    "No improvement in {cough} or {dyspnea}.",
    "Denies [fever], change in appetite, [nausea].",
    "No [bleeding] from the {ulcer}.",
    "No [pain] with exertion, [cough] or [fever].",
    "No evidence of [metastasis] in patients with {melanoma}.",
    "No findings consistent with [pneumonia].",
    "Denies any problems with [vertigo].",
    "No family history of [diabetes].",
    "There is no cure for {asthma}.",
    "There is no doubt that {sepsis} caused it.",
    "He has not only {asthma} but also {eczema}.",
    "Cannot rule out {pneumonia}.",
    "We can't exclude {pneumonia}.",
    "{Pneumonia} cannot be excluded.",
    "{Pneumonia} is not ruled out.",
    "{Embolism} should be ruled out.",
    "Admitted to rule out {infarction}.",
    "No [fever], r/o {sepsis}.",
    "[Embolism] was ruled out.",
    "He ruled out for [infarction].",
    "The scan ruled out [embolism].",
    "She is [seizure]-free on treatment for {epilepsy}.",
    "She has been [pain] free since.",
    "She is not {seizure}-free.",
    "He remains free of [angina].",
    "There is free {fluid}.",
    "His [nausea] and [vomiting] resolved.",
    "The [rash] has completely resolved.",
    "[Obstruction], resolved.",
    "The {rash} has not resolved.",
    "The {rash} has partially resolved.",
    "She has {asthma} and the [fever] has resolved.",
    "{Cough} persists, [fever] resolved.",
    "{Loss of appetite} and {nausea}.",
    "{Absent reflexes} and {ataxia}.",
    "{Lack of energy} and {insomnia}.",
    "{Migraine without aura} and {nausea}.",
    "No [loss of appetite], [absent reflexes] or [ataxia].",
    "{Gram-negative sepsis} and {shock}.",
    "She has gram-negative {sepsis}.",
    "She has gram negative {sepsis}.",
    "She has triple negative {breast cancer}.",
    "The {breast cancer} is ER negative.",
    "An [HIV]-negative man with {tuberculosis}.",
    "Testing for [influenza] is negative.",
    "A negative [Babinski sign].",
    "[HIV] -ve, {hepatitis} +ve.",
    "Screen -ve for [anemia] and [jaundice].",
    "[Effusion] is not seen.",
    "[Effusion] and [pneumothorax] are absent.",
    "{Cough} present, [fever] absent.",
    "She doesn't have [diabetes].",
    "She doesn\u2019t have any [diabetes].",
    "She has never had [seizures].",
    "He is not [anemic] or [jaundiced].",
    "He was not lethargic or [agitated].",
    "He is not in [distress].",
    "He does not give a history of [deafness].",
    "I do not think that she has [pneumonia].",
    "He does not take his tablets for {hypertension}.",
    "The {pain} is not relieved by rest.",
    "Neither [fever] nor [rash] was seen.",
    "The drug did not reduce {seizures}.",
    "The drug failed to prevent {seizures}.",
    "The drug did not cause [seizures].",
    "The drug had no effect on {seizures}.",
    "No significant difference in {mortality} was found.",
    "Coffee was not associated with an increased risk of {cancer}.",
    "No patient developed [neutropenia].",
    "None of the patients had [neutropenia].",
    "Mutations were not found in patients with {cancer}.",
    "Patients with {diabetes} were excluded.",
    "The cause of {autism} is not known.",
    "Nitric oxide (NO) mediates {hypotension}.",
    "Case no. 3 had {sepsis}.",
    "Imaging failed to show a [fracture].",
    "{Ataxia} in the absence of [neuropathy].",
    "The presence or absence of {neuropathy}.",
    "A non-[diabetic] man with non-Hodgkin {lymphoma}.",
    "{Asthma} (no [wheeze]) and {eczema}.",
    "No signs of infection (e.g. [fever]) today.",
    "No evidence of C. difficile [colitis]. {Anemia} is stable.",
    "No 1.5 cm [nodule].",
    "Inhibition of NO synthesis induces {hypertension}.",
    "It lowered the pressure without reducing {albuminuria}.",
    "Neither dose significantly decreased the {hyperemia}.",
    "No increased [dyspnea] or [cough].",
    "The absence of dystrophin causes {muscular dystrophy}.",
    "Mice without the gene develop {cancer}.",
    "There is no response, suggesting {neuropathy}.",
    "No findings suggesting [neuropathy].",
    "She denies [pain] in her back or any [numbness].",
    "No change in {cough}, {wheeze} or {dyspnea}.",
    "There was complete resolution of the [effusion].",
    "It was given to hasten resolution of the {fistula}.",
    "Negative [nausea], negative abdominal [pain].",
    "He no longer has [headaches].",
    "He no longer takes tablets for {gout}.",
    "[Fever] and [chills] are denied.",
    "The scan excluded [embolism].",
    "[Ulcer] is gone.",
    "He has gone home with {pneumonia}.",
    "{Diabetes}, not on insulin, and {gout}.",
    "He is not in remission from {leukemia}.",
    "{Hypertension}, not well controlled.",
    "Resolved [pneumonia] with {scarring}.",
    "Afebrile, no acute [distress], alert, with {tremor}.",
    "No h/o [diabetes]/[hypertension].",
    "No [fever] today and was treated for {cellulitis}.",
    "Non-insulin-dependent {diabetes} and non-productive {cough}.",
    "The {tumor} has not grown.",
    "Return if the {fever} has not resolved.",
    "Denies [suicidal ideation]/[homicidal ideation] but endorses {anxiety}.",
    "İ😀 é: no [fever]. {Cough}.",
]
LAYOUTS = [
    "Denies:\n- [fever]\n- [chills]\n\n{Cough} for a week.",
    "Denies:\n[Fever]\n[Chills]\nReports:\n{Cough}",
    "Denies: [fever], [chills]\nReports: {cough}",
    "Denies: [fever], [chills]. {Cough} is better.",
    "Denies:\n\n1. [Fever].\n2. [Pain] when walking.\n3. [Chills].\n{Cough} for a week.",
    "Denies:\n[Fever]\n[Chills]\n{Cough} is better.",
    "Denies:\n[Fever], [chills].\n{Cough} for a week.",
    "Denies:\n[Fever]\nASSESSMENT\n{Asthma}",
    "Negative for\n[Fever]\n[Chills]\nPositive for\n{Cough}",
    "Negative for:\n  • [fever]\n  • [chills]\nPositive for:\n  • {cough}",
    "Pertinent negatives: [fever], [chills].",
    "Pertinent negatives include [fever] and [chills].",
    "The patient denies any of the following:\n* [fever]\n* [rash]",
    "- No [fever]\n- {Cough}\n- No [rash]\n- {Asthma}",
    "No [fever]\n{Cough}\n{Asthma}",
    "no [fever]\n{cough}\n{asthma}",
    "No [fever]\n\n{cough}",
    "[Fever]: no\n{Cough}: yes\n[Rash]: denied\n[Edema]: none\n{Asthma}",
    "{Cough}: yes, [Fever]: no, {Rash}: yes",
    "[Fever]: No  {Cough}: Yes",
    "{Cough}: yes [fever]: no",
    "[Fever]? No. {Cough}? Yes.",
    "[Fever] - no\n{Cough} - yes",
    "[Fever]\tNo\n{Cough}\tYes",
    "| [Fever] | No |\n| {Cough} | Yes |",
    "[Fever]: not present\n[Rash]: absent\n[HIV]: negative",
    "{Asthma}: no [wheeze] today.",
    "Allergies: none\n{Asthma}",
    "Smoker: no\n{Asthma}\n{Eczema}",
    "Lungs: no [wheeze] Heart: {murmur}",
    "(-) [chills], (+) {cough}",
    "ROS: (+) {cough} (-) [chills] (-) [fever] (+) {rash}",
    "(-) [fever], [chills]",
    "[fever] (-), {cough} (+)",
    "{rash} (+) [fever] (-) {cough} (+)",
    "ER(-) {breast cancer}",
    "+{cough}, -[fever], -[chills]",
    "[Fever]: no\n{cough}: yes\n[rash]: no\n{asthma}: yes",
    "[Fever]: no\n[Chills]: no\n{Cough}: 3 days",
    "[Fever]: denied\n{Cough} since Monday",
    "[Fever] denied\n{Cough} since Monday",
    "[Reflexes] absent\n{Ataxia}",
    "{Cough}\nAbsent [reflexes]",
    "[Fever] (-)\n{Cough} (+)",
    "Denies:\n- [chest pain] at rest or on\n  exertion\n- [fever]",
    "Lungs: clear, no [wheeze]\nHeart: {murmur}",
    "1. {Asthma}\n2. [Pneumonia] - resolved\n3. {Gout}",
    "No known allergies\n{Asthma}\n{Gout}",
    "{Cough}: yes\nSmoker: no\n{Asthma}",
    "Denies\xa0[fever].",
    "[Fever]\nNo\n{Cough}\nYes\n[Rash]\nNo",
    "[Fever] no\n{Cough} yes",
    "No acute [distress], mild {edema}",
    "Reflexes absent\n{Ataxia}",
    "Screen: all negative\n{Asthma}",
    "Strep negative\n{Asthma}",
    "Negative\n{Asthma}",
    "No complaints except:\n- {cough}",
    "She was admitted on Monday with loose stools, but there was no evidence of\n"
    "C. difficile [colitis]. Her stay was otherwise notable only for a bout of\n{gout}.",
    "-{cough}\n-{fever}",
    "The patient is a man of sixty who was seen in the clinic today and denies\n[fever]. {Cough}\n"
    "began on Monday.",
]


def parse(marked: str) -> tuple[str, list[Offsets], list[bool]]:
    text, spans, expected = "", [], []
    for piece in re.split(r"(\[.*?\]|\{.*?\})", marked, flags=re.DOTALL):
        if piece.startswith(("[", "{")):
            spans.append((len(text), len(text) + len(piece) - 2))
            expected.append(piece[0] == "[")
            piece = piece[1:-1]
        text += piece
    return text, spans, expected


def assert_as_marked(marked: str) -> None:
    text, spans, expected = parse(marked)
    assert negated(text, spans) == expected, marked


@pytest.mark.parametrize("marked", PROSE + LAYOUTS)
def test_examples_hold_in_capitals_and_with_windows_line_ends(marked):
    for variant in marked, marked.upper(), marked.replace("\n", "\r\n"):
        assert_as_marked(variant)


@pytest.mark.parametrize("width", [60, 72, 80, 10_000])
def test_sentences_keep_their_meaning_in_a_wrapped_paragraph(width):
    for seed in range(20):
        paragraph = " ".join(random.Random(seed).sample(PROSE, 12))
        assert_as_marked(textwrap.fill(paragraph, width, break_on_hyphens=False))


def test_spans_may_overlap_repeat_and_be_in_any_order():
    text = "No breast cancer. Has asthma."
    spans = [(22, 28), (10, 16), (3, 16), (3, 9), (10, 16)]
    assert negated(text, spans) == [False, True, True, True, True]
    assert negated(text, []) == []


def test_any_text_gives_an_answer_for_each_span_whatever_their_order():
    pieces = re.findall(r"\w+|\W", parse(" ".join(PROSE + LAYOUTS))[0] + "\ud800\x00\xa0")
    for seed in range(300):
        draw = random.Random(seed)
        text = draw.choice(["", " "]).join(draw.choices(pieces, k=60))
        starts = draw.choices(range(len(text)), k=6)
        spans = [(start, min(start + draw.randint(1, 9), len(text))) for start in starts]
        answers = negated(text, spans)
        assert len(answers) == len(spans)
        assert negated(text, spans[::-1]) == answers[::-1]


@pytest.mark.parametrize(
    "unit",
    [
        "no x, ",
        "no ",
        "x absent ",
        "denies:\n- x\n",
        "not x or ",
        "x: no ",
        "(-) x ",
        "not really ",
    ],
)
def test_time_is_linear_in_the_length_of_the_text(unit):
    def seconds(repeats: int) -> float:
        text = unit * repeats + "x"
        spans = [found.span() for found in re.finditer("x", text)]
        start = time.process_time()
        negated(text, spans)
        return time.process_time() - start

    assert seconds(4000) < 30 * seconds(400) + 0.05
