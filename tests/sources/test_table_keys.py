"""The keys by which `table` reads a file as it is."""

import datetime
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from keblm_ray.config.settings import validate
from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.table import Table
from tests.sources.readings import rows_of, workbook

NAMES = [("1", "big kidney"), ("2", "cyst, renal")]
BY_POSITION = {"columns": {"concept_id": 1, "name": 3}}


def read(tmp_path, name, content, **keys):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return validate(Table, {"path": str(tmp_path / name), **keys}).read()


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("x.txt", "1\ta, b, c\tbig kidney\n\n2\td, e, f\tcyst, renal\n", BY_POSITION),
        ("x.csv", "Ours\n1;;big kidney;\n2;;cyst, renal;\n", BY_POSITION),
        ("x.csv", 'id,a,term\n1,,big kidney\n2,,"cyst, renal"', BY_POSITION | {"header": True}),
        ("x.csv", "1|a,b,c|big kidney\n2|d,e|cyst, renal", BY_POSITION | {"delimiter": "|"}),
        ("x.json", '[[1, null, "big kidney"], [2, 0, "cyst, renal"]]', BY_POSITION),
        ("x.xlsx", workbook(a=[[1, "", "big kidney"], [], [2, 0, "cyst, renal"]]), BY_POSITION),
        ("x.json", json.dumps([{"Concept ID": id, "name": x} for id, x in NAMES], indent=1), {}),
        ("x.json", json.dumps(dict(NAMES)), {"columns": {"concept_id": "key", "name": "value"}}),
        (
            "x.json",
            json.dumps({id: [["primary", name]] for id, name in NAMES}),
            {"columns": {"concept_id": "key", "name": "value.2"}},
        ),
        (
            "x.json",
            json.dumps({"a": {"rows": [{"concept_id": id, "n": {"en": x}} for id, x in NAMES]}}),
            {"root": "a.rows", "columns": {"name": "n.en"}},
        ),
        (
            "x.tsv",
            "concept_id\tname\tActive\twhy\n1\tbig kidney\t1\t\n3\ta\t0\t\n"
            "4\tb\t1\tD\n2\tcyst, renal\t1\t\n",
            {"where": {"active": 1, "why": None}},
        ),
        (
            "x.jsonl",
            '{"concept_id": 1, "name": "big kidney"}\n{"concept_id": 3, "name": "a", "old": true}\n'
            '{"concept_id": 2, "name": "cyst, renal", "old": false}',
            {"unless": {"old": [True, "yes"]}},
        ),
        (
            "x.csv",
            "concept_id;name\n1;big kidney\n2;cyst, renal".encode("utf-16"),
            {"encoding": "UTF-16"},
        ),
        (
            "x.xlsx",
            workbook(
                notes=[["Read me"]],
                terms=[["Ours"], [], ["Name", "Concept ID"], *([x, int(id)] for id, x in NAMES)],
            ),
            {},
        ),
        (
            "x.xlsx",
            workbook(
                old=[["concept_id", "name"], [9, "a"]],
                new=[["concept_id", "name"], *map(list, NAMES)],
            ),
            {"sheet": "New"},
        ),
    ],
    ids=range(15),
)
def test_one_table_in_many_layouts(tmp_path, name, content, keys):
    reading = read(tmp_path, name, content, **keys)
    assert rows_of(reading)["names"] == NAMES
    assert not reading.tally.suspicious + reading.tally.doubts
    assert rows_of(name_source({"path": tmp_path / name, **keys}).read())["names"] == NAMES


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("x.csv", "id,a,term\n1,,a\n2,,b", BY_POSITION, "line 1: this may be a header.*key header"),
        ("x.csv", "1,a\n2,b", BY_POSITION, "no rows of 3 cells"),
        (
            "x.csv",
            "1,a,b\n2,c,d\n3,e,f,g",
            BY_POSITION,
            "line 3: 4 cells, but the other rows have 3",
        ),
        ("x.csv", "1,a", {"columns": {"concept_id": 0}}, "counting from 1"),
        ("x.csv", "1,a", {"columns": {"concept_id": 1, "name": "b"}}, "all by name, or all by"),
        (
            "x.csv",
            "concept_id,name,def\n1,a,b",
            {"columns": {"text": "deff"}},
            "columns.text: .*deff",
        ),
        ("x.csv", "concept_id,name\n1,a", {"columns": {"name": ["name", "syn"]}}, "column syn"),
        ("x.csv", "concept_id,name\n1,a", {"columns": {"types": "kind"}}, "column kind"),
        ("x.csv", "concept_id,name\n1,a", {"where": {"actve": 1}}, "where: .*column actve"),
        ("x.csv", "concept_id,name,b\n1,a,c", {"split": {"b": "|"}}, "split: .*does not name it"),
        ("x.csv", "concept_id,name\n1,a", {"encoding": "hex"}, "encoding: hex is no encoding"),
        ("x.csv", "concept_id,name\n3.38401E+15,a", {}, r"rounded, such as 3\.38401E\+15"),
        ("x.csv", "head_id;relation;tail_id\n1;is;3,4E+12", {}, "a spreadsheet has rounded"),
        ("x.xlsx", workbook(a=[["concept_id", "name"], [3384011000036100, "a"]]), {}, "rounded"),
        (
            "x.xlsx",
            workbook(a=[["doc_id", "text"]], b=[["doc_id", "text"]]),
            {},
            "sheets a, b.*key sheet",
        ),
        ("x.xlsx", workbook(a=[["doc_id", "text"]]), {"sheet": "b"}, "no sheet b. It has a"),
        ("x.tsv", "concept_id\tname\tb\n1\ta\t\n2\ttwo\twords\t\n", {}, "line 3: 4 cells"),
        ("x.tsv", "concept_id\tname\tb\n2\ttwo\twords\t\n1\ta\t\n", {}, "line 2: 4 cells"),
        ("x.tsv", 'concept_id\tname\n1\t"a\n2\t5"\n', {}, "line 2: .*quoting: false"),
        ("x.json", '{\n"rows": []\n}', {}, "line 1: .*the key root"),
        ("x.json", '[\n{"name": "a"},,]', {}, "line 2: this is not valid JSON"),
        ("x.json", '[{"concept_id": 1, "name": {"en": "a"}}]', {}, "item 1: .*as in name.name"),
    ],
    ids=range(22),
)
def test_a_refusal_names_the_cause(tmp_path, name, content, keys, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content, **keys)


@pytest.mark.parametrize("name", ["x.json", "x.jsonl", "x.parquet", "x.csv"])
def test_lists_give_a_row_for_each_item(tmp_path, name):
    objects = [
        {"id": "1", "label": "Cyst", "syn": None, "rel": None},
        {
            "id": "2",
            "label": "Ren",
            "syn": [{"val": "a"}, {"val": "b"}],
            "rel": {"is_a": ["1", "3"]},
        },
    ]
    pq.write_table(pa.Table.from_pylist(objects), tmp_path / "written")
    content = {
        "x.json": json.dumps(objects),
        "x.jsonl": "\n".join(map(json.dumps, objects)),
        "x.parquet": (tmp_path / "written").read_bytes(),
        "x.csv": "id,label,syn.val,rel.is_a\n1,Cyst,,\n2,Ren,a; b;,1|3",
    }[name]
    columns = {
        "concept_id": "id",
        "name": ["label", "syn.val"],
        "head_id": "id",
        "tail_id": "rel.is_a",
    }
    keys = {"relations": {"rel.is_a": "is a"}, "split": {"syn.val": ";", "rel.is_a": "|"}}
    reading = read(tmp_path, name, content, columns=columns, **keys)
    assert rows_of(reading)["names"] == [("1", "Cyst"), ("2", "Ren"), ("2", "a"), ("2", "b")]
    assert rows_of(reading)["triples"] == [("2", "is a", "1"), ("2", "is a", "3")]
    assert not reading.tally.suspicious


def test_coded_relations_get_words_or_are_pointed_out(tmp_path):
    content = "head_id,relation,tail_id\n1,116680003,2\n1,363698007,3\n1,treats,4\n"
    assert read(tmp_path, "x.csv", content).tally.doubts.total() == 2
    reading = read(tmp_path, "x.csv", content, relations={"116680003": "is a"})
    assert rows_of(reading)["triples"] == [("1", "is a", "2"), ("1", "treats", "4")]
    assert reading.tally.suspicious.total() == 1


def test_a_filter_that_keeps_nothing_is_suspicious(tmp_path):
    reading = read(tmp_path, "x.csv", "concept_id,name,on\n1,a,Y\n", where={"on": True})
    assert list(reading.tally.suspicious) == ["where or unless keeps no row of a file"]


def test_a_workbooks_numbers_are_read_as_it_shows_them(tmp_path):
    ids = [12, (7, "000"), (250.1, "0.00"), (0.123, "0.0"), 123456789012345, "1.10"]
    date = (datetime.date(2020, 9, 2), "d-mmm")
    rows = [["concept_id", "name"], *([id, "a\r\nb"] for id in ids), [date, "gene", "a note"]]
    reading = read(tmp_path, "x.xlsx", workbook(a=rows))
    shown = ["12", "007", "250.10", "0.123", "123456789012345", "1.10"]
    assert rows_of(reading)["names"] == [*((id, "a b") for id in shown), ("2020-09-02", "gene")]
    assert reading.tally.doubts.total() == 1


def test_a_folders_workbooks_are_read_unless_they_are_originals_or_no_tables(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("concept_id,name\n1,a\n")
    for stem, id in ("a", 8), ("b", 2), ("~$b", 9):
        (tmp_path / f"{stem}.xlsx").write_bytes(workbook(a=[["concept_id", "name"], [id, stem]]))
    (tmp_path / "package.json").write_text('{"name": "ours"}')
    assert rows_of(Table(path=str(tmp_path)).read())["names"] == [("1", "a"), ("2", "b")]
    assert "package.json has the columns of no table" in caplog.text


@pytest.mark.parametrize("seed", range(30))
def test_any_cells_come_back_from_a_file_without_quoting(tmp_path, seed):
    rng, delimiter = random.Random(seed), "\t|"[seed % 2]
    texts = ("".join(rng.choices('ab"",; é', k=6)).strip() or "a" for _ in range(20))
    rows = [(str(id), text) for id, text in enumerate(texts)]
    content = "".join(f"{id}{delimiter}{text}\n" for id, text in [("concept_id", "name"), *rows])
    assert rows_of(read(tmp_path, "x.txt", content, quoting=False))["names"] == rows


def test_a_quotation_mark_that_opens_no_cell_is_text_in_a_file_with_tabs(tmp_path):
    names = ["aspirin", '"examplaban', "heparin", 'needle 1/2" long', '"open']
    rows = [(str(id), name) for id, name in enumerate(names)]
    content = "".join(f"{id}\t{name}\t\n" for id, name in rows)
    assert rows_of(read(tmp_path, "x.csv", "concept_id\tname\tb\n" + content))["names"] == rows


def test_positions_count_empty_cells_and_lose_no_first_row(tmp_path):
    content = "\tnone, so, far\t\nD1\tFever, acute, mild\t\nD2\tCough, dry, bad\ttussis\n"
    reading = read(tmp_path, "x.txt", content, columns={"concept_id": 1, "name": [2, 3]})
    assert [id for id, _ in rows_of(reading)["names"]] == ["D1", "D2", "D2"]
    assert reading.tally.records == 3
    with pytest.raises(InputError, match="the key delimiter"):
        read(tmp_path, "x.txt", "D1|D9,a\nD2|D8,b", columns={"concept_id": 1, "name": 2})


def test_a_filter_sees_split_cells_and_pandas_floats(tmp_path):
    keys = {"where": {3: "drug"}, "unless": {4: 1}, "split": {3: "|"}}
    content = "1,a,Drug|Chem,\n2,b,Drug,1.0\n3,c,Chem,\n"
    reading = read(tmp_path, "x.csv", content, columns={"concept_id": 1, "name": 2}, **keys)
    assert rows_of(reading)["names"] == [("1", "a")]
