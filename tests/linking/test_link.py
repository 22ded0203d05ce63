import csv
import datetime
import io
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import openpyxl
import pytest
from safetensors.torch import load_file, save_file

import keblm_ray
from keblm_ray.inference.spreadsheet import escape_formula
from keblm_ray.model.encoder import Encoder
from keblm_ray.sources.base import Source
from tests.ontology import term_id
from tests.sources.readings import workbook

NAMES = "concept_id,name\nK1,Big kidney\nK1,enlarged renal\nH2,small heart\nL3,sore liver\n"


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.fixture
def link(keblm, runs):
    write("names.csv", NAMES)
    return lambda *more, **options: keblm(
        "link", str(runs()), "--dictionary", "names.csv", *more, **options
    )


def test_vectors_are_cached_by_model_and_content(runs, model, tmp_path):
    def embedded(model, file, **options):
        with patch.object(
            Encoder, "vectors", autospec=True, side_effect=Encoder.vectors
        ) as vectors:
            model.link([], file, **options)
        return sum(len(call.args[1]) for call in vectors.call_args_list)

    first = write(tmp_path / "a.csv", NAMES)
    assert embedded(model, first) == 4
    with patch.object(Source, "read", side_effect=AssertionError):
        assert embedded(keblm_ray.load(runs() / "model"), write(tmp_path / "b.csv", NAMES)) == 0
    assert embedded(model, first, pooling="mean") == 4
    assert embedded(keblm_ray.load(runs().parents[1] / "backbone"), first) == 4
    write(first, NAMES.replace("liver", "eye"))
    assert model.link(["sore eye"], first)[0][0].name == "sore eye"


def test_a_loaded_model_is_cached_as_what_it_was(runs, tmp_path):
    folder, file = (
        shutil.copytree(runs() / "model", tmp_path / "m"),
        write(tmp_path / "a.csv", NAMES),
    )
    old, [weights] = keblm_ray.load(folder), folder.glob("fusion/*.safetensors")
    save_file({name: 3 * each for name, each in load_file(weights).items()}, weights)
    with pytest.raises(keblm_ray.InputError, match="take the checksums out"):
        keblm_ray.load(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksums"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    old.link([], file)
    keblm_ray.load(folder).link([], file)
    [first, _] = cached = list(tmp_path.glob("cache/**/*.arrow"))
    assert first.read_bytes() != cached[1].read_bytes()


def test_rows_inside_stray_quotation_marks_are_refused(link):
    write("in.csv", 'id,term\n1,"big kidney\n2,heart\n3,liver 5"\n')
    assert "line 2: a quotation mark" in link("--csv", "in.csv", "--column", "term", status=2).err
    write("in.csv", 'term\n"big kidney\nheart"\n')
    assert "line 2: a quotation mark" in link("--csv", "in.csv", "--column", "term", status=2).err


def test_an_interrupted_dictionary_goes_on_where_it_was(model, tmp_path, monkeypatch):
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 2)
    file, vectors, seen = write(tmp_path / "a.csv", NAMES), Encoder.vectors, []

    def fail_once(self, texts, *rest):
        seen.append(texts[0])
        if len(seen) == 2:
            raise KeyboardInterrupt
        return vectors(self, texts, *rest)

    with patch.object(Encoder, "vectors", fail_once):
        with pytest.raises(KeyboardInterrupt):
            model.link([], file)
        model.link([], file)
    assert seen == ["big kidney", "small heart", "small heart"]


def test_names_that_the_model_cannot_tell_apart_are_found_by_their_spelling(model, tmp_path):
    long = "kidney " * 30
    rows = f"A1,肾\nB2,肝\nC3,{long}big\nD4,{long}small\nE5,Rib\nF6,rib\n"
    file = write(tmp_path / "a.csv", rows)
    found = model.link(["肝", f"{long}small", "RIB!", "心", "", "  "], file, top=2)
    assert [[each.concept_id for each in own] for own in found] == [
        *(["B2"], ["D4", "C3"], ["E5", "F6"]),
        *([], [], []),
    ]
    assert found[2][0] == keblm_ray.Candidate(concept_id="E5", name="Rib", score=1.0)
    signs = write(tmp_path / "b.csv", "N1,HER2-\nP2,HER2+\n")
    assert [own.concept_id for [own] in model.link(["her2+", "HER2-"], signs, top=1)] == [
        "P2",
        "N1",
    ]


def test_each_line_of_standard_input_gets_a_line(keblm, runs, monkeypatch):
    mentions = ["Big kidney", "", "x" * 1_000_000, "pale\x0bnose\u2028 \ré", "small heart"]
    given = io.BytesIO("\r\n".join(mentions).encode("utf-8-sig"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(given))
    monkeypatch.setattr("keblm_ray.inference.texts.TEXTS_AT_ONCE", 2)
    out, _ = keblm("link", str(runs()), "--dictionary", "terms.obo", "--top", "2")
    answers = list(map(json.loads, out.splitlines()))
    assert [each["mention"] for each in answers] == mentions
    best = {"concept_id": term_id(0, 0), "name": "big kidney", "score": 1.0}
    more = {"label": "Enlarged renal", "rank_score": 1.0, "ties": 0, "alt_ids": []}
    assert answers[0]["candidates"][0] == best | more
    assert answers[-1]["candidates"][0]["concept_id"] == term_id(1, 1)


def test_a_terminal_gets_a_table_without_control_characters(link, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    out, _ = link("sore liver", "\x1b[2J[bold]")
    assert out.splitlines()[2].split() == ["sore", "liver", "L3", "sore", "liver", "1.000"]
    decided = link("--decide", "enlarged renal").out.splitlines()[2]
    assert " ".join(decided.split()[2:]) == "K1 Big kidney enlarged renal 1.000 accept 96%"
    assert "[2J[bold]" in out
    assert "\x1b[2J" not in out


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_spreadsheet_keeps_its_cells_and_rows(link, delimiter):
    rows = [
        ["", "Term ", "note", "note"],
        ["007", " small heart", 'two\r\nlines, "quoted"; é', "-1.5"],
        ["", "", "", ""],
        ["2", "", "no mention", ""],
        ["3", "BIG KIDNEY", "", "1e5"],
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["Term"], [], *rows])
    write("in.txt", text.getvalue(), "utf-8-sig")
    link("--csv", "in.txt", "--column", "term", "--out", "out.txt")
    assert Path("out.txt").read_bytes().startswith(b"\xef\xbb\xbf")
    with Path("out.txt").open(encoding="utf-8-sig", newline="") as file:
        linked = list(csv.reader(file, delimiter=delimiter))
    assert [row[:4] for row in linked] == rows
    assert [row[4:] for row in linked] == [
        ["Term_concept_id", "Term_name", "Term_score"],
        ["H2", "small heart", "1.0000"],
        ["", "", ""],
        ["", "", ""],
        ["K1", "Big kidney", "1.0000"],
    ]


def test_a_single_column_keeps_its_empty_lines_and_its_commas(link):
    write("in.csv", 'term\nsore, liver\n\n"small heart"\nsmall heart; term?\nterm\n')
    out, _ = link("--csv", "in.csv", "--column", "term", "--top", "4")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [(row["term"], row["term_concept_id"]) for row in rows[:3]] == [
        ("sore, liver", "L3"),
        ("", ""),
        ("small heart", "H2"),
    ]
    assert len(rows) == 5
    assert rows[0]["term_name_3"]
    assert rows[0]["term_name_4"] == ""


def test_an_ascii_terminal_is_no_obstacle(link, monkeypatch):
    write("in.csv", "term\nSjögren\n")
    with open(sys.stdout.fileno(), "w", encoding="ascii", buffering=1, closefd=False) as ascii:
        monkeypatch.setattr("sys.stdout", ascii)
        assert "Sjögren" in link("--csv", "in.csv", "--column", "term").out
        monkeypatch.setattr(ascii, "isatty", lambda: True)
        assert "Sj?gren" in link("Sjögren").out


def test_no_cell_that_is_written_is_a_formula(link):
    write("names.csv", "concept_id,name\n@A1,=big kidney\n")
    write("in.csv", "=term,x\n-big kidney,+cmd|' /C calc'!A0\n")
    out, _ = link("--csv", "in.csv", "--column", "term")
    assert list(csv.reader(io.StringIO(out))) == [
        ["'=term", "x", "'=term_concept_id", "'=term_name", "'=term_score"],
        ["'-big kidney", "'+cmd|' /C calc'!A0", "'@A1", "'=big kidney", "1.0000"],
    ]
    assert [escape_formula(x)[0] for x in (" =1", "\tx", "-1+1", "-e1", "-1,5", "+2e-3", "-")] == [
        *"''''-+-"
    ]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("a,b\n1,2\n", "--column c", "no header with c"),
        ("a,a\n1,2\n", "--column a", "two columns are called a"),
        ("a,b\n1,2\n1,2,3\n", "--column a", "line 3: 3 cells, but the header has 2"),
        ('a,b\n1,"2\n', "--column a", "line 2: cannot split"),
        ("a,a_score\n1,2\n", "--column a", "already has a column a_score"),
        ("a\n1\n", "--column a --out in.csv", "it is a file that is read"),
        ("a\n1\n", "--column a --out names.csv", "it is a file that is read"),
        ("a\n1\n", "--column a --out out.ods", "should end in .csv"),
        ("id,kind,x\n1,a,2\n", "--column a", "line 2: a is in this row, and not in the header"),
        ("a\n1\n", "--column a --out backbone", "is not a file"),
        ("a\n1\n", "", "--csv with --column"),
        ("a\n1\n", "--column a mention", "Give mentions, or else"),
        ("a\n1\n", "--column a --dictionary gone.obo", "gone.obo does not exist"),
        ("a\n1\n", "--column a --accept-at 95", "such as 0.95"),
        ("a,a_label\n1,2\n", "--column a --decide", "already has a column a_label"),
        ("a\n1\n", "--column a --format pubmed", "is none of"),
        ("a\n1\n", "--column a --set columns.name=term", "has the columns of no table"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(link, content, arguments, message):
    write("in.csv", content)
    out, err = link("--csv", "in.csv", "--out", "out.csv", *arguments.split(), status=2)
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert Path("in.csv").read_text() == content
    assert not Path("out.csv").exists()


def test_a_workbook_is_linked_into_a_workbook_or_a_csv(keblm):
    Path("names.csv").write_text("concept_id,name\n007,big kidney\n8,=cyst\n")
    day = datetime.datetime(2020, 1, 2)
    rows = [
        ["Ours"],
        ["id", "term", "seen"],
        [(7, "000"), "big kidney", (day, "d-mmm")],
        [],
        ["=1\x0b", "=cyst"],
    ]
    Path("in.xlsx").write_bytes(workbook(old=[["id", "term"]], new=rows))
    command = (
        "link",
        "backbone",
        "--dictionary",
        "names.csv",
        "--csv",
        "in.xlsx",
        "--column",
        "term",
    )
    assert "--sheet" in keblm(*command, status=2).err
    for out in "out.xlsx", "out.csv":
        keblm(*command, "--sheet", "new", "--out", out)
    _, first, empty, last = openpyxl.load_workbook("out.xlsx").active.rows
    assert [cell.value for cell in first] == [7, "big kidney", day, "007", "big kidney", 1]
    assert (first[0].number_format, {cell.value for cell in empty}) == ("000", {None})
    assert [(last[at].value, last[at].data_type) for at in (0, 4)] == [
        ("=1_x000B_", "s"),
        ("=cyst", "s"),
    ]
    lines = Path("out.csv").read_bytes().decode().split("\r\n")
    assert lines[0].startswith("\ufeffid,term,seen,term_concept_id")
    assert lines[1] == "007,big kidney,2020-01-02,007,big kidney,1.0000"


def test_a_cell_that_no_workbook_holds_is_refused(keblm):
    Path("in.csv").write_text(f"term,note\na,{'b' * 40_000}\n")
    command = "link", "backbone", "--dictionary", "terms.obo", "--csv", "in.csv", "--column", "term"
    assert "32,767 characters" in keblm(*command, "--out", "out.xlsx", status=2).err
    assert not Path("out.xlsx").exists()
