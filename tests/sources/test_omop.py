"""Invented concepts in OMOP's tables."""

import csv
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.omop import Omop
from keblm_ray.sources.reading import blocks
from tests.sources.readings import rows_of, saved_by_a_spreadsheet, zipped

CONCEPT = (
    "concept_id concept_name domain_id vocabulary_id standard_concept concept_code invalid_reason"
)
TABLES = {
    "CONCEPT": [
        CONCEPT.split(),
        ["1", '"examplaban', "Drug", "RxNorm", "S", "11", ""],
        ["2", 'needle 1/2"', "Device", "SNOMED", "S", "22", ""],
        ["3", "NA", "Drug", "ATC", "C", "A01", ""],
        ["4", "retired", "Drug", "RxNorm", "", "44", "U"],
    ],
    "CONCEPT_SYNONYM": [
        ["concept_id", "concept_synonym_name", "language_concept_id"],
        *(["1", "exa, ban", "4180186"], ["1", "ejemplabán", "4182511"], ["4", "gone", "4180186"]),
    ],
    "CONCEPT_RELATIONSHIP": [
        ["concept_id_1", "concept_id_2", "relationship_id", "invalid_reason"],
        *(["1", "3", "Is a", ""], ["1", "2", "Has dev", ""], ["1", "1", "Maps to", ""]),
        *(["4", "1", "Maps to", ""], ["2", "3", "Is a", "D"]),
    ],
    "RELATIONSHIP": [["relationship_id", "relationship_name"], ["Has dev", "Has device (SNOMED)"]],
}
EXPECTED = {
    "concepts": [
        ("1", '"examplaban', ["Drug"]),
        ("2", 'needle 1/2"', ["Device"]),
        ("3", "NA", ["Drug"]),
    ],
    "names": [("1", '"examplaban'), ("2", 'needle 1/2"'), ("3", "NA"), ("1", "exa, ban")],
    "triples": [("1", "is a", "3"), ("1", "has device", "2")],
    "xrefs": [("1", "xref", "RxNorm:11"), ("2", "xref", "SNOMED:22"), ("3", "xref", "ATC:A01")],
}


def athena(tables=TABLES):
    return {
        f"{name}.csv": "".join("\t".join(row) + "\n" for row in rows)
        for name, rows in tables.items()
    }


def read(path, **keys):
    return validate(Omop, {"path": str(path), **keys}).read()


def test_athenas_download(tmp_path):
    others = {"PERSON.csv": b"\xff", "CONCEPT_CPT4.csv": "x", "CONCEPT_ANCESTOR.csv": "x"}
    reading = read(path := zipped(tmp_path / "download.zip", athena() | others))
    assert rows_of(reading) == EXPECTED
    assert (reading.tally.dropped.total(), reading.tally.suspicious) == (6, {})
    dictionary = name_source(path).read(names_only=True)
    assert (rows_of(dictionary), dictionary.tally.records) == (EXPECTED | {"triples": []}, 7)


@pytest.mark.parametrize("seed", range(10))
def test_a_databases_csv_however_it_is_saved(tmp_path, seed):
    rng = random.Random(seed)
    for name, (header, *rows) in TABLES.items():
        null = rng.choice(["", "NA", "NULL"])
        rows = [[*row[:-1], row[-1] or null] for row in rows]
        (tmp_path / f"{name.lower()}.csv").write_bytes(saved_by_a_spreadsheet(rng, header, rows))
    assert rows_of(read(tmp_path, quoting=True)) == EXPECTED


def test_parquet_in_parts_with_numbers_and_nulls(tmp_path):
    for name, (header, *rows) in TABLES.items():
        (folder := tmp_path / name.lower()).mkdir()
        for part, row in enumerate(rows):
            cells = (int(x) if x.isdecimal() else x or None for x in row)
            table = pa.Table.from_pylist([dict(zip(header, cells, strict=True))])
            pq.write_table(table, folder / f"part-{part}.snappy.parquet")
    assert rows_of(read(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("keys", "ids", "triples"),
    [
        ({"vocabularies": ["rxnorm", "ATC"]}, ["1", "3"], 1),
        ({"domains": ["Device"]}, ["2"], 0),
        ({"standard": True}, ["1", "2"], 1),
    ],
)
def test_filters(tmp_path, keys, ids, triples):
    rows = rows_of(read(zipped(tmp_path / "x.zip", athena()), **keys))
    assert ([id for id, *_ in rows["concepts"]], len(rows["triples"])) == (ids, triples)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ([], {"vocabularies": ["SNOMEDCT"]}, "no concept is of SNOMEDCT.*ATC, RxNorm, SNOMED"),
        (["5", "two", "words", "Drug", "ATC", "", "5", ""], {}, "line 6: expected 7 cells"),
        (["4.1E+07", "a", "Drug", "ATC", "", "5", ""], {}, "line 6: concept_id is not a whole"),
        (["9999999999", "a", "Drug", "ATC", "", "5", ""], {}, "line 6: concept_id is not below"),
        (["5", "a", "Drug", "ATC", "", "5", "X"], {}, "line 6: invalid_reason is not D, U or"),
    ],
)
def test_a_fault_is_named(tmp_path, row, keys, message):
    path = zipped(tmp_path / "x.zip", athena(TABLES | {"CONCEPT": [*TABLES["CONCEPT"], row]}))
    with pytest.raises(InputError, match=message):
        read(path, **keys)


def test_quoted_names_among_tabs_are_pointed_out(tmp_path):
    csv.writer(text := io.StringIO(), delimiter="\t").writerows(TABLES["CONCEPT"])
    (tmp_path / "CONCEPT.csv").write_text(text.getvalue())
    assert read(tmp_path).tally.doubts.total() == 2


@pytest.mark.parametrize("seed", range(10))
def test_any_names_come_back_whatever_the_blocks(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", rng.choice([5, 64, 4096]))
    ids = map(str, rng.sample(range(2**31), 50))
    names = [(id, "".join(rng.choices('a"é,|;\\', k=5))) for id in ids]
    rows = [CONCEPT.split(), *([*each, "Drug", "ATC", "", "", ""] for each in names)]
    rows.insert(20, rng.choice([[], [""] * 7, CONCEPT.split()]))
    text = athena({"x": rows})["x.csv"].replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    (tmp_path / "mine.txt").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    assert rows_of(read(tmp_path / "mine.txt"))["names"] == names


def test_loincs_keywords_and_the_concept_for_no_match_are_no_names(tmp_path):
    keywords = "Bld; Blood; Chemistry; Glu; Point in time"
    tables = {
        "CONCEPT": [
            CONCEPT.split(),
            ["0", "No matching concept", "Metadata", "None", "", "No matching concept", ""],
            ["1", "Glucose in Blood", "Measurement", "LOINC", "S", "1-1", ""],
            ["2", "Excision", "Procedure", "CPT4", "S", "22", ""],
        ],
        "CONCEPT_SYNONYM": [
            TABLES["CONCEPT_SYNONYM"][0],
            *(["1", keywords, "4180186"], ["1", "Glucose Bld", "4180186"]),
            *(["2", "Excision; arm; deep", "4180186"], ["0", "No match", "4180186"]),
        ],
    }
    names = rows_of(read(zipped(tmp_path / "x.zip", athena(tables))))["names"]
    assert sorted(names) == [
        *(("1", "Glucose Bld"), ("1", "Glucose in Blood")),
        *(("2", "Excision"), ("2", "Excision; arm; deep")),
    ]
