"""Numbers and case in the ranking. The model is random, so the rules alone must get these right."""

import pytest

from keblm_ray.linking.dictionary import Dictionary, LabelledText
from keblm_ray.linking.linker import Linker
from keblm_ray.linking.settings import LinkerSettings
from keblm_ray.sources.dictionaries import name_source

STAGES = [f"S{n}\tchronic kidney disease stage {n}" for n in range(1, 6)]
FACTORS = [f"F{x}\tfactor {x} deficiency" for x in ("II", "V", "VII", "VIII", "IX", "X")]
DOSES = [f"D{x}\tlorazepam {x} mg tablet" for x in ("0.5", "5", "2.5")]
THYROXINE = ["MG\tlevothyroxine 50 mg tablet", "MCG\tlevothyroxine 50 mcg tablet"]
CASES = [
    *("ALL\tacute lymphoblastic leukemia", "ALL\tALL", "NO\tnitric oxide", "NO\tNO"),
    *("CO\tcarbon monoxide", "CO\tCO", "Co\tcobalt", "Co\tCo", "COPD\tCOPD", "F\tFever"),
]


@pytest.fixture
def write(tmp_path):
    def write(rows):
        (tmp_path / "d.tsv").write_text("\n".join(["concept_id\tname", *rows]))
        return tmp_path / "d.tsv"

    return write


def spelling_linker(dictionary):
    return Linker(dictionary, None, LinkerSettings(True, 25, "first", 0.2))


def test_the_same_meaning_is_accepted_and_no_other(model, write):
    right = {
        "lorazepam .5 mg tablet": "D0.5",
        "chronic kidney disease stage IV": "S4",
        "chronic kidney disease stage V": "S5",
        "factor 8 deficiency": "FVIII",
        "factor 9 deficiency": "FIX",
        "levothyroxine 50 µg tablet": "MCG",
        "FEVER": "F",
    }
    wrong = dict.fromkeys(["lorazepam 2-5 mg tablet", "lymphocytes %", "all", "no", "No"])
    file = write([*STAGES, *FACTORS, *DOSES, *THYROXINE, *CASES, "L\tlymphocytes #"])
    links = model.decide([*right, *wrong], file)
    found = [x.candidates[0].concept_id if x.decision == "accept" else None for x in links]
    assert dict(zip([*right, *wrong], found, strict=True)) == right | wrong


def test_an_opposite_is_not_accepted_at_any_precision(model, write):
    file = write(["A\thyperkalemia", "B\tleft knee pain", "C\themophilia A"])
    links = model.decide(["hypokalemia", "right knee pain", "hemophilia B"], file, accept_at=0.5)
    assert "accept" not in {link.decision for link in links}


def test_case_and_letters_choose_among_equal_names(model, write):
    rows = ["A\tCAMP", "B\tcAMP", "R\tRNase III", "S\tRNase 3", "M\tMeniere", "N\tMénière"]
    right = {"Co": "Co", "CO": "CO", "cAMP": "B", "rnase 3": "S", "RNase-III": "R", "ménière": "N"}
    rows, right = [*rows, "AS\tAS", "As\tAs"], right | {"As": "As"}
    found = model.link([*right, "co"], write(CASES + rows), top=1)
    assert [(x.concept_id, x.ties) for [x] in found] == [
        *((id, 0) for id in right.values()),
        ("CO", 1),
    ]


def test_the_equal_number_comes_first_among_many(model, write, monkeypatch):
    """No mention equals a name, and there are more concepts than the deepest search returns."""
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 300)
    rows = [f"K{n}\tsmall kidney with sore liver, type {n}" for n in range(1, 900)]
    rows += [f"{n}\tlevothyroxine sodium {n / 1000} MG Oral Tablet" for n in (25, 50, 75, 500)]
    right = {f"small kidneys, sore liver type {n}": f"K{n}" for n in (1, 11, 111, 898)}
    right |= {"small kidney with sore liver IV": "K4", "small kidney, sore liver XIV": "K14"}
    right |= {f"levothyroxine sodium {n} µg oral tablets": str(n) for n in (25, 50, 500)}
    found = model.link(right, write(rows), top=1)
    assert [x.concept_id for [x] in found] == list(right.values())


def test_an_equal_number_does_not_outweigh_the_words(write):
    dictionary = Dictionary.read([name_source(write([*DOSES, "A\taspirin 81 mg tablet"]))], True)
    [[best]] = spelling_linker(dictionary).match(["lorazepam 81 mg tablet"], 1)
    assert (best.concept.concept_id[0], best.numbers_disagree) == ("D", True)


@pytest.mark.parametrize("change", [str, str.upper, str.lower])
def test_a_dictionary_in_one_case_still_knows_its_words_from_its_acronyms(write, change):
    dictionary = Dictionary.read([name_source(write(map(change, [*CASES[:4], *CASES[8:]])))], True)
    expected = {
        "all": True,
        "no": True,
        "ALL": False,
        "copd": False,
        "fever": False,
        "FEVER": False,
    }
    found = spelling_linker(dictionary).match(list(expected), 1)
    assert [(x.is_equal, x.case_disagrees) for [x] in found] == [
        (True, x) for x in expected.values()
    ]


def test_a_label_counts_for_the_case_that_it_has(write):
    dictionary = Dictionary.read([name_source(write(CASES))], True)
    labelled = dictionary.plus([LabelledText("all", ("ALL",)), LabelledText("no", ())])
    [[word], [no], [gas]] = spelling_linker(labelled).match(["all", "no", "NO"], 1)
    assert (word.case_disagrees, no.refusals, gas.refusals) == (False, 1, 0)
