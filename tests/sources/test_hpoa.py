import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.hpoa import Hpoa
from tests.ontology import HPOA_HEADER, annotation
from tests.sources.readings import rows_of, saved_by_a_spreadsheet

ROWS = [
    annotation("OMIM:1", "Cyst, type 1", "HP:1", frequency="1/2"),
    annotation("OMIM:1", "Cyst, type 1", "HP:1", frequency="0.5%"),
    annotation("OMIM:1", "CYST, TYPE 1", "HP:2", aspect="I"),
    annotation("OMIM:1", "Cyst, type 1", "HP:3", qualifier="NOT"),
    annotation("007", "NA", "HP:4", frequency="0/12"),
    annotation("007", "NA", "HP:5", frequency="0%"),
    annotation("007", "NA", "HP:6", frequency="HP:0040285"),
    annotation("ORPHA:2", 'The "2" form; late', "HP:7", frequency="10/10", aspect="C"),
]
CLEAN = "\n".join(['#description: "HPO, annotated"', HPOA_HEADER, *ROWS]) + "\n"


def read(tmp_path, content):
    (tmp_path / "x.hpoa").write_bytes(content.encode())
    return Hpoa(path=str(tmp_path / "x.hpoa")).read()


def test_every_table(tmp_path):
    reading = read(tmp_path, CLEAN)
    rows = rows_of(reading)
    assert rows["triples"] == [
        ("OMIM:1", "has phenotype", "HP:1"),
        ("OMIM:1", "has mode of inheritance", "HP:2"),
        ("ORPHA:2", "has clinical course", "HP:7"),
    ]
    assert rows["concepts"] == [
        ("OMIM:1", "CYST, TYPE 1", ["disease"]),
        ("007", "NA", ["disease"]),
        ("ORPHA:2", 'The "2" form; late', ["disease"]),
    ]
    assert rows["names"][:2] == [("OMIM:1", "CYST, TYPE 1"), ("OMIM:1", "Cyst, type 1")]
    assert reading.tally.dropped == {
        "repeated row of triples": 1,
        "negated with NOT": 1,
        "frequency of zero": 3,
    }


@pytest.mark.parametrize("seed", range(30))
def test_a_spreadsheets_saving_gives_the_same_tables(tmp_path, seed):
    header, *rows = (line.split("\t") for line in [HPOA_HEADER, *ROWS])
    saved = saved_by_a_spreadsheet(random.Random(seed), header, rows).decode()
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


def test_the_header_of_older_releases(tmp_path):
    old = CLEAN.replace("database_id\tdisease_name", "#DatabaseID\tDiseaseName")
    assert read(tmp_path, old) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("qualifier", "other"), "no header with qualifier"),
        (CLEAN.replace("evidence", "Aspect"), "line 2: two columns are called aspect"),
        (CLEAN + "OMIM:9\tcut", "line 11: 2 cells, but the header has 12"),
        (CLEAN + ROWS[0] + "\tmore", "line 11: 13 cells"),
        (HPOA_HEADER, "no annotations"),
    ],
    ids=range(5),
)
def test_bad_files_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (annotation("OMIM:9", "a", "HP:1", aspect=""), "the aspect is none of P, I, C, M, H"),
        (annotation("OMIM:9", "a", "HP:1", "MAYBE"), "the qualifier is neither empty nor NOT"),
        (annotation("OMIM:9", "a", ""), "database_id, disease_name or hpo_id is empty"),
    ],
)
def test_an_odd_row_is_counted_and_the_rest_is_read(tmp_path, row, reason):
    reading = read(tmp_path, CLEAN + row)
    assert reading.tables["triples"] == read(tmp_path, CLEAN).tables["triples"]
    assert reading.tally.suspicious == {reason: 1}
