"""Names that an encoder finds alike: the same words in another order, and opposites."""

import pytest

from keblm_ray.linking.normalization import normalize_name
from keblm_ray.linking.wording import are_opposites, have_same_words

SAME = [
    ("kidney stones", "Kidney stone"),
    ("coronary arteries", "coronary artery"),
    ("cancer of the lung", "lung cancer"),
    ("closed fracture of femur", "closed femur fracture"),
    ("malignant neoplasm of left breast", "left breast malignant neoplasm"),
    ("acute myeloid leukemia", "Leukemia, Myeloid, Acute"),
    ("nonsmall cell carcinoma", "non-small cell carcinoma"),
    ("TNFalpha", "TNF-alpha"),
]
OTHER = [
    ("liver metastasis of lung cancer", "lung metastasis of liver cancer"),
    ("lung cancer liver metastasis", "lung metastasis of liver cancer"),
    ("fracture of left femur and right tibia", "fracture of right femur and left tibia"),
    ("acute on chronic renal failure", "chronic on acute renal failure"),
    ("anemia in kidney disease", "kidney disease in anemia"),
    ("albumin creatinine ratio", "creatinine albumin ratio"),
    ("LDL/HDL", "HDL/LDL"),
    ("high T4 low TSH", "low T4 high TSH"),
    ("A→G mutation", "G→A mutation"),
    ("glutaric acidemia I", "glutaric acidemia 1"),
    ("endoscope", "endoscopy"),
    ("low back pain", "lumbar pain"),
    ("left and right heart failure", "left heart failure"),
    ("hypopotassemia", "low potassium"),
    ("vitamin deficiency", "a vitamin deficiency"),
]
OPPOSITE = [
    ("hypokalemia", "hyperkalemia"),
    ("low potassium", "hyperkalemia"),
    ("left knee ache", "right knee pain"),
    ("migraine with aura", "migraine without aura"),
    ("acute sinusitis", "Sinusitis, chronic"),
    ("non-Hodgkin lymphoma", "Hodgkin's lymphomas"),
    ("nontoxic goiter", "toxic goiter"),
    ("hemophilia A", "hemophilia B"),
    ("B-cell lymphoma", "T-cell lymphoma"),
]


@pytest.mark.parametrize("pair", [*SAME, *OTHER, *OPPOSITE])
def test_names_have_the_same_words_or_opposite_ones_or_neither(pair):
    for first, second in (pair, pair[::-1]):
        assert have_same_words(first, second) == (pair in SAME)
        assert are_opposites(normalize_name(first), normalize_name(second)) == (pair in OPPOSITE)
