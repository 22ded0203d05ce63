"""Invented codes in ICD-10-CM's three layouts."""

import random
import string

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.icd10cm import Icd10cm
from tests.sources.readings import rows_of, zipped

TABULAR = """<?xml version="1.0" encoding="utf-8"?>
<ICD10CM.tabular><version>2026</version><chapter><name>1</name><desc>Inventions (X00-X99)</desc>
<section id="X00"><desc>Fevers (X00)</desc>
<diag><name>X00</name><desc>Fever</desc>
  <includes><note>pyrexia</note></includes><excludes1><note>rash (X01)</note></excludes1>
  <diag><name>X00.0</name><desc>Fever, type one</desc>
    <inclusionTerm><note>First fever</note></inclusionTerm><codeFirst><note>cause</note></codeFirst>
</diag></diag></section></chapter></ICD10CM.tabular>"""
CODES = [("X00", "Fever"), ("X00.0", "Fever, type one")]


def order_file(codes):
    lines = (
        f"{at:05} {code.replace('.', ''):7} 1 {name[:60]:60} {name}\r\n"
        for at, (code, name) in enumerate(codes, start=1)
    )
    return "".join(lines)


def codes_file(codes):
    return "".join(f"{code.replace('.', ''):7} {name}\n" for code, name in codes)


def test_the_tabular_list(tmp_path):
    files = {"icd10cm_tabular_2026.xml": TABULAR, "icd10cm_index_2026.xml": "<ICD10CM.index/>"}
    path = zipped(tmp_path / "x.zip", files)
    assert rows_of(name_source(path).read()) == {
        "concepts": [(*each, ["Inventions"]) for each in CODES],
        "names": [CODES[0], ("X00", "pyrexia"), CODES[1], ("X00.0", "First fever")],
        "triples": [("X00.0", "is a", "X00")],
        "xrefs": [("X00.0", "alternative", "X000")],
    }
    assert rows_of(Icd10cm(path=path, inclusion_terms=False).read())["names"] == CODES


def test_the_order_file_is_chosen_and_agrees_with_it(tmp_path):
    files = {"icd10cm_order_2026.txt": order_file(CODES), "icd10cm_codes_2026.txt": "not read"}
    path = zipped(tmp_path / "x.zip", files | {"icd10cm_order_addenda_2026.txt": "Add: x"})
    rows = rows_of(name_source(path).read())
    assert (rows["names"], rows["triples"]) == (CODES, [("X00.0", "is a", "X00")])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("write", [order_file, codes_file])
def test_any_codes_come_back(tmp_path, write, seed):
    rng, codes = random.Random(seed), {"A00": "first"}
    for _ in range(30):
        rest = "".join(rng.choices("0123XA", k=rng.randrange(5)))
        code = f"{rng.choice(string.ascii_uppercase)}{rng.randrange(100):02}.{rest}".rstrip(".")
        codes[code] = " ".join(rng.choices(["pox,", "1", "0", '"a"', "A00"], k=rng.randint(1, 30)))
    (tmp_path / "mine.txt").write_text(write(codes.items()))
    concepts = rows_of(name_source(tmp_path / "mine.txt").read())["concepts"]
    assert concepts == [(*each, []) for each in codes.items()]


@pytest.mark.parametrize("content", ["0016070 Bypass", "X00     Fever\n0010 Cholera", "a\nb", ""])
def test_other_lists_are_refused(tmp_path, content):
    (tmp_path / "x.txt").write_text(content)
    with pytest.raises(InputError, match=r"expected a code of ICD-10-CM|has no codes|is empty"):
        Icd10cm(path=str(tmp_path / "x.txt")).read()
