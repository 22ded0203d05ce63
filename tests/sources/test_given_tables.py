"""A program's table gives the rows that a plain CSV file of it gives."""

import io
import random
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.given_tables import as_plain, dictionary_source, source_table
from keblm_ray.sources.table import Table
from keblm_ray.store import Location

CSV = "concept_id,name\n12,fever\n12,pyrexia\n7,null\n,orphan\n900,肾 cyst\n31,\n"
NAMES = {("12", "fever"), ("12", "pyrexia"), ("7", "null"), ("900", "肾 cyst")}


def read(**options):
    return pd.read_csv(io.StringIO(CSV), keep_default_na=False, na_values=[""], **options)


def names_of(dictionary):
    rows = dictionary_source(dictionary).read().tables["names"].to_pylist()
    return {(row["concept_id"], row["name"]) for row in rows}


def tables_of(source, folder):
    table, keys = source_table(source)
    table.write(file := table.file(Location.of(folder), "ours"))
    return Table(**keys, path=file.uri).read().tables


SAME_CELLS = {
    "floats": read,
    "nullable": lambda: read(dtype_backend="numpy_nullable"),
    "arrow types": lambda: read(dtype_backend="pyarrow"),
    "objects": lambda: read().astype(object),
    "float32": lambda: read().astype({"concept_id": "float32"}),
    "categories": lambda: read().astype("category"),
    "mixed": lambda: read().assign(concept_id=[12, "12", 7.0, pd.NA, np.int8(9) * 100.0, "31"]),
    "decimals": lambda: read().assign(
        concept_id=[*map(Decimal, [12, 12, 7]), None, Decimal(900), 31]
    ),
    "index": lambda: read().set_index("concept_id"),
    "two levels": lambda: read().assign(site=1).set_index(["site", "concept_id"]),
    "index and column": lambda: read().set_index("concept_id", drop=False),
    "series": lambda: read().set_index("concept_id")["name"],
    "odd columns": lambda: read().assign(blob=[object()] * 6, seen=pd.Timestamp(0))[::-1][::-1],
    "arrow": lambda: pa.Table.from_pandas(read()),
    "chunks": lambda: pa.concat_tables(pa.table(part) for part in (read()[:1], read()[1:])),
    "batch": lambda: pa.table(pd.concat([read(), read()])).combine_chunks().to_batches()[0][6:],
    "views": lambda: pa.table(
        {
            "concept_id": read()["concept_id"],
            "name": pa.DictionaryArray.from_arrays(
                [0, 1, 2, 3, 4, None], pa.array(list(read()["name"][:5]), pa.string_view())
            ),
        }
    ),
    "bytes": lambda: read().assign(name=lambda table: table["name"].str.encode("utf-8")),
}
OTHER_LAYOUTS = {
    "two columns": lambda: read().set_axis(["code", "term"], axis=1),
    "names first": lambda: read().set_axis(["snomed", "wording"], axis=1).iloc[:, ::-1],
    "no titles": lambda: read(header=None, skiprows=1),
    "other spelling": lambda: read().set_axis(["Concept ID", "NAME"], axis=1).assign(x=1),
    "unnamed index": lambda: read(dtype=str).dropna().set_index("concept_id").rename_axis(None),
    "keys": lambda: {
        "path": read().set_axis(["a", "b"], axis=1).assign(name="wrong"),
        "columns": {"concept_id": "a", "name": "b"},
    },
    "positions": lambda: {
        "path": read().assign(x=1).iloc[:, ::-1],
        "columns": {"concept_id": 3, "name": 2},
    },
    "lists": lambda: read().groupby("concept_id")["name"].agg(list),
    "arrays": lambda: read().groupby("concept_id")["name"].unique().map(np.array).reset_index(),
    "any collection": lambda: pd.DataFrame(
        {"concept_id": [12, 7, 900, 31], "name": [{"fever", "pyrexia"}, "null", ("肾 cyst",), None]}
    ),
    "nested": lambda: {
        "path": read().assign(name=[[{"en": name}] for name in read()["name"]]),
        "columns": {"name": "name.en"},
    },
    "split": lambda: {
        "path": pd.DataFrame({"id": [12, 7, 900], "terms": ["fever;pyrexia", "null", "肾 cyst"]}),
        "split": {"terms": ";"},
    },
    "filter": lambda: {
        "path": pd.concat([read().assign(ok=True), read().assign(name="old", ok=False)]),
        "where": {"ok": (True, "yes")},
    },
}


@pytest.mark.parametrize("name", SAME_CELLS | OTHER_LAYOUTS)
def test_every_form_of_a_table_gives_the_names_of_its_file(name, tmp_path):
    (tmp_path / "names.csv").write_text(CSV)
    assert (
        names_of((SAME_CELLS | OTHER_LAYOUTS)[name]()) == names_of(tmp_path / "names.csv") == NAMES
    )


def test_the_same_cells_are_the_same_source():
    assert len({dictionary_source(make()).path for make in SAME_CELLS.values()}) == 1


def test_a_hash_follows_the_cells_and_not_their_layout_in_memory():
    rng, by_digest = random.Random(0), {}
    for _ in range(300):
        cells = [rng.choices(["", "a", "aa", "é", None], k=2) for _ in "12"]
        before = rng.choices(["x", None], k=rng.randrange(3))
        columns = [pa.array(before + column, pa.string())[len(before) :] for column in cells]
        table, _ = source_table(pa.table(columns, ["concept_id", "name"]))
        content = tuple(cell or "" for column in cells for cell in column)
        assert by_digest.setdefault(table.digest, content) == content
    assert len(by_digest) == len(set(by_digest.values()))


def test_a_damaged_copy_is_made_again():
    Path(dictionary_source(read()).path).write_bytes(b"PAR1")
    assert names_of(read()) == NAMES


def test_long_whole_numbers_keep_their_digits():
    table = pd.DataFrame({"concept_id": [999000011000000103, None], "name": "a"}, dtype=object)
    assert names_of(table) == {("999000011000000103", "a")}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (read().assign(concept_id=999000011000000103.0), "last digits are lost"),
        (read().assign(concept_id=np.float32(40481087)), "last digits are lost"),
        (read().assign(concept_id=250.1), "ids with decimals"),
        (read().assign(name=pd.Series(["secret \udc80"] * 6, dtype=object)), "not valid Unicode"),
        (read().assign(Name="secret"), "two columns called Name"),
        (
            read().assign(concept_id=[[1, 2]] * 6),
            "the table dictionary, row 1: concept_id is a list",
        ),
        (read()["name"][1:], "the table dictionary has the columns of no table"),
        (read()[:0], "has no rows"),
        ({"path": read(), "format": "obo"}, "no file of obo"),
        ({"path": read(), "where": {"absent": 1}}, "has the column absent"),
    ],
)
def test_what_is_ambiguous_is_refused_by_its_cause(table, message):
    with pytest.raises(InputError, match=message) as raised:
        names_of(table)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "make",
    [
        lambda texts: pd.Series(texts, name="note"),
        lambda texts: pa.array(texts),
        lambda texts: pd.DataFrame({"text": texts, "name": "Jane Roe"}),
        lambda texts: {"format": "text", "path": pd.Series(texts)},
        lambda texts: {"path": pd.DataFrame({"note": texts}), "columns": {"text": "note"}},
        lambda texts: {"path": pd.DataFrame({"note": texts}), "columns": {"text": 1}},
    ],
)
def test_texts_without_ids_are_documents(make, tmp_path):
    documents = tables_of(make(["One note.", None, "Another.", "One note."]), tmp_path)["documents"]
    assert b"Jane" not in b"".join(file.read_bytes() for file in tmp_path.rglob("*.parquet"))
    assert sorted(documents["text"].to_pylist()) == ["Another.", "One note."]


def test_triples_and_names_share_ids_that_only_one_table_has_as_floats(tmp_path):
    table = pd.DataFrame({"concept_id": [1, 2], "name": ["a", "b"], "parent": [None, 1]})
    keys = {
        "columns": {"head_id": "concept_id", "tail_id": "parent"},
        "relations": {"parent": "is"},
    }
    triples = tables_of({"path": table} | keys, tmp_path)["triples"]
    assert triples.to_pylist() == [{"head_id": "2", "relation": "is", "tail_id": "1"}]


@pytest.mark.parametrize(
    "unless",
    [
        lambda gone: {"patient": gone["patient"].unique()},
        lambda gone: {"patient": gone.set_index("patient").index},
        lambda gone: {"patient": dict.fromkeys(gone["patient"]).keys()},
        lambda gone: {"patient": pa.array(gone["patient"])},
        lambda gone: {"patient": gone["patient"]},
        lambda gone: {"day": "2020-01-01"},
        lambda gone: {"seen": "2020-01-01 00:00:00"},
    ],
)
def test_a_filter_leaves_its_rows_out_however_its_values_are_held(tmp_path, unless):
    notes = pd.DataFrame({"doc_id": [1, 2], "patient": ["A", "B"], "text": ["withdrawn", "kept"]})
    notes["day"] = pd.to_datetime(["2020-01-01", "2020-01-02"])
    notes["seen"] = notes["day"] + pd.to_timedelta([0, 9], "h")
    source = as_plain({"path": notes, "unless": unless(notes[:1])})
    assert tables_of(source, tmp_path)["documents"]["text"].to_pylist() == ["kept"]
