"""The one spelling of names, and what it says of numbers and case. No model is needed."""

import random
import time
import unicodedata

import pytest

from keblm_ray.linking.acronyms import WrittenName, case_disagrees, rests_on_acronym
from keblm_ray.linking.normalization import normalize, normalize_name, split_composite
from keblm_ray.linking.quantities import agreement, quantities

SAME = {
    "lorazepam 0.5 mg": [
        "lorazepam .5 mg",
        "Lorazepam 0.50MG",
        "lorazepam 0,5 mg",
        "lorazepam 0·5 mg",
    ],
    "2-5 mg": ["2 - 5 mg", "2\u20135mg", "2 to 5 milligrams", "2.0-5.0 mg"],
    "1000 unit": ["1,000 units", "1 000 U", "1000 UNT"],
    "50 mcg": ["50 \u00b5g", "50\u03bcg", "50 ug", "50 micrograms", "50-MCG"],
    "5 umol/l": ["5 µmol/L", "5 mcmol / l", "5 µM", "5 micromol per litre"],
    "5 mg/kg/day": ["5mg/kg/d", "5 mg per kg per day"],
    "250 mg/5ml": ["250 mg/5 mL", "250mg / 5cc"],
    "5 mg/m 2": ["5 mg/m²", "5 mg/m2"],
    "10^9 l": ["10⁹/L", "10*9/L"],
    "1 1/2 tablets": ["1½ tablets"],
    "1:1000": ["1:1,000", "1 : 1000"],
    "5 %": ["5%", "5 per cent", "5.0 percent"],
    "bmi >= 30": ["BMI ≥ 30", "BMI>=30", "BMI >/= 30"],
    "t score -2.5": ["T-score \u22122.5", "T score -2.50"],
    "her 2-": ["HER2-", "HER-2\u2212", "HER2 (-)", "HER2 -ve", "HER2 -"],
    "er+ pr-": ["ER+/PR-", "ER(+), PR(-)", "ER +ve PR -ve"],
    "ca 2+": ["Ca²⁺", "Ca(2+)"],
    "h 2 o": ["H₂O"],
    "stage 4": ["stage IV", "STAGE IV", "stage iv", "Stage \u2163", "stage four", "stage4"],
    "stage 3 b": ["stage IIIb", "stage 3B", "stage III-B"],
    "grade 1-2": ["grade I-II", "grade I to II"],
    "types 1 and 2": ["types I and II", "types 1 & 2"],
    "ckd 5": ["CKD V", "CKD-5"],
    "factor 10 deficiency": ["factor X deficiency"],
    "factor 8": ["Factor VIII"],
    "glutaric aciduria 1": ["glutaric aciduria I"],
    "second toe": ["2nd toe"],
    "tnf alpha": ["TNF\u03b1", "TNF-\u03b1", "TNF-alpha"],
    "beta 2 agonist": ["β2-agonist", "ß2 agonist", "beta-2 agonist", "β₂ agonist"],
    "sjogren syndrome": ["Sjögren syndrome", "Sjo\u0308gren\u2019s syndrome", "Sjogren's Syndrome"],
    "hepatitis": ["hepa\u00adtitis", "\ufeffhepa\u200btitis", "\uff28epatitis", "- hepatitis."],
    "cystic fibrosis": ["cystic \ufb01brosis", "cystic\r\n  fibrosis", "cystic\u00a0fibrosis"],
    "non small cell": ["non-\nsmall cell", "non\u2011small\u2013cell", "non- small cell"],
    "covid 19": ["COVID19", "COVID-\n19"],
    "headache severe": ["headache - severe", "headache- severe", "headache\u2014severe"],
    "pre and post operative": ["pre- and post-operative"],
    "copd": ["C.O.P.D."],
    "amoxicillin and clavulanate": ["amoxicillin + clavulanate"],
    "lipitor": ["Lipitor®", "Lipitor™"],
}
UNCHANGED = [
    *("iv fluids", "morphine iv", "alteplase iv", "vitamin d", "x linked", "type x linked"),
    *("fragile x syndrome", "troponin i", "complement factor i", "i", "ci", "i feel sick"),
    *("vi antigen", "46 xx", "x ray", "protein s", "año", "καρκίνος", "fußpilz", "मधुमेह", "肾"),
]
DIFFERENT = [
    ("lorazepam .5 mg", "lorazepam 5 mg"),
    ("tab.5 mg", "tab 5 mg"),
    ("2-5 mg", "2.5 mg"),
    ("2-5 mg", "5 mg"),
    ("1,250 mg", "1,25 mg"),
    ("1.000 IU", "1 IU"),
    ("50 µg", "50 mg"),
    ("5 mM", "5 mm"),
    ("5 mg", "5 mg/kg"),
    ("glucose mg/dL", "glucose mmol/L"),
    ("every 12 hours", "every 12 days"),
    ("10³", "103"),
    ("1:1000", "1:10,000"),
    ("1/2", "1.2"),
    ("lymphocytes %", "lymphocytes #"),
    ("lymphocytes %", "lymphocytes"),
    ("HER2-", "HER2+"),
    ("HER2-", "HER2"),
    ("blood group O -", "blood group O"),
    ("HER2-negative", "HER2+"),
    ("ER+/PR-", "PR+/ER-"),
    ("(+)-menthol", "(-)-menthol"),
    ("protein ++", "protein +++"),
    ("BMI > 30", "BMI < 30"),
    ("BMI > 30", "BMI ≥ 30"),
    ("less than 2 cm", "more than 2 cm"),
    ("T-score -2.5", "T-score 2.5"),
    ("stage IV", "stage 1"),
    ("stage IIIa", "stage 3b"),
    ("albinism I", "albinism II"),
    ("first degree burn", "3rd degree burn"),
    ("hepatitis B", "hepatitis C"),
    ("amlodipine 5 mg / benazepril 10 mg", "amlodipine 10 mg / benazepril 5 mg"),
]


def compared(first, second):
    sides = [quantities(normalize_name(text)) for text in (first, second)]
    assert agreement(*sides) == agreement(*sides[::-1])
    return agreement(*sides)


@pytest.mark.parametrize("spelling", [*SAME, *UNCHANGED])
def test_what_means_the_same_is_spelt_the_same(spelling):
    forms = [spelling, spelling.capitalize(), *SAME.get(spelling, [])]
    assert {form: normalize_name(form) for form in forms} == dict.fromkeys(forms, spelling)


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_what_changes_the_meaning_is_kept_and_disagrees(first, second):
    assert normalize_name(first) != normalize_name(second)
    assert compared(first, second) == "different"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("levothyroxine 50 µg", "levothyroxine sodium 0.05 MG Oral Tablet", "same"),
        ("cefazolin 1 g", "1,000 mg of cefazolin", "same"),
        ("HER2+", "HER2-positive", "same"),
        ("ER+", "estrogen receptor positive", "same"),
        ("< 2 cm", "less than 20 mm", "same"),
        ("T2DM", "diabetes type II", "same"),
        ("a 5 mg / b 10 mg", "b 10 mg / a 5 mg", "same"),
        ("diabetes", "diabetes type 2", "missing"),
        ("stage 3", "stage 3a", "missing"),
        ("lisinopril 10", "lisinopril 10 mg", "missing"),
        ("22q11.2 deletion", "22q11 2 deletion", "missing"),
    ],
)
def test_quantities_agree_in_other_words(first, second, expected):
    assert compared(first, second) == expected


@pytest.mark.parametrize("seed", range(3))
def test_invisible_differences_change_no_spelling(seed):
    rng, texts = random.Random(seed), [*SAME, *UNCHANGED, *(text for text, _ in DIFFERENT)]
    for _ in range(300):
        text = ", ".join(rng.sample(texts, 3))
        altered = "".join(
            rng.choice([" ", "\t", "  ", "\u00a0"]) if x == " " else x + rng.choice(["", "\u00ad"])
            for x in unicodedata.normalize("NFD", text)
        )
        assert normalize_name(altered) == normalize_name(text)


def test_any_text_is_spelt_in_time_that_grows_with_its_length():
    rng = random.Random(0)
    pieces = [
        *["0", "1", ".", ",", "-", "+", "/", "(", ")", "%", "<", "µ", "²", "\n"],
        " ",
        "000",
        "mg",
        "type ",
        "i",
        "iv",
        "a",
    ]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        for strips in (True, False):
            spelt = normalize(text, strips)
            assert spelt == " ".join(spelt.split())
            assert agreement(quantities(spelt), quantities(spelt)) == "same"
            assert bool(spelt) == bool(text.strip())
    for piece in [*pieces, "111 ", "1,", "i-", "a.", "mg/"]:
        start = time.process_time()
        quantities(normalize_name(f"type 1{piece * 20_000}; 1 mg i"))
        assert time.process_time() - start < 2, piece


def test_punctuation_stays_if_that_is_asked_for():
    assert (
        normalize("Crohn's disease (stage IV), .5MG", False) == "crohn disease ( stage 4 ) , 0.5 mg"
    )


@pytest.mark.parametrize(
    "mention",
    [
        *("amoxicillin 250 mg/5 mL oral suspension", "heparin 18 units/kg bolus dose"),
        *("fentanyl 25 µg/hr skin patch", "Norco 5/325 mg tablet", "ER+/PR- breast cancer"),
        *("laceration 2 cm or more in length", "BMI greater than or equal to 40"),
    ],
)
def test_a_quantity_is_not_split_as_a_list(mention):
    assert split_composite(mention) == (mention,)


LEUKEMIA = "acute lymphoblastic leukemia"


@pytest.mark.parametrize(
    ("mention", "name", "label", "has_case", "is_acronym", "disagrees"),
    [
        ("all", "ALL", LEUKEMIA, True, True, True),
        ("All", "ALL", "ALL", True, True, True),
        ("all", "ALL", LEUKEMIA.upper(), False, True, True),
        ("all", "all", LEUKEMIA, False, True, True),
        ("ALL", "all", LEUKEMIA, False, True, False),
        ("ALL", "All", "All", True, True, True),
        ("aids", "AIDS", "acquired immunodeficiency syndrome", True, True, True),
        ("charge", "CHARGE", "CHARGE syndrome", True, True, True),
        ("child", "CHILD", "congenital hemidysplasia, ichthyosis and limb defects", *[True] * 3),
        ("no", "No", "nobelium", True, True, True),
        ("mg", "MG", "myasthenia gravis", True, True, True),
        ("Co", "CO", "carbon monoxide", True, True, True),
        ("CO", "Co", "cobalt", True, True, True),
        ("Mg", "Mg", "magnesium", True, True, False),
        ("Co", "Co", "cobalt", True, True, False),
        ("Co poisoning", "CO poisoning", "CO poisoning", True, False, True),
        ("no inhalation", "NO inhalation", "NO inhalation", True, False, True),
        ("Ct head", "CT head", "CT head", True, False, False),
        ("Urine PH", "Urine pH", "Urine pH", True, False, False),
        ("Metformin 500 Mg", "metformin 500 MG", "metformin 500 MG", True, False, False),
        ("Stage Ii", "stage II", "stage II", True, False, False),
        ("ct of chest", "CT of Chest", "CT of Chest", True, False, False),
        ("Pain In Leg", "Pain in leg", "Pain in leg", True, False, False),
        ("charge syndrome", "CHARGE syndrome", "CHARGE syndrome", True, False, False),
        ("copd", "COPD", "emphysema", True, True, False),
        ("Htn", "HTN", "hypertension", True, True, False),
        ("mi", "MI", "myocardial infarction", True, True, False),
        ("HBA1C", "HbA1c", "glycated hemoglobin", True, True, False),
        ("ms", "ms", "sclerosis", False, True, False),
        ("FEVER", "Fever", "Fever", True, False, False),
        ("SEPSIS", "sepsis", "sepsis", True, False, False),
        ("fever", "FEVER", "Pyrexia", True, False, False),
        ("gout", "GOUT", "GOUT", False, False, False),
        ("leg", "LEG", "LEG", False, False, False),
        ("NO APPETITE", "No appetite", "Anorexia", True, False, False),
    ],
)
def test_where_case_matters(mention, name, label, has_case, is_acronym, disagrees):
    written = WrittenName(name, label, has_case)
    found = rests_on_acronym(mention, written), case_disagrees(mention, written)
    assert found == (is_acronym, disagrees)
