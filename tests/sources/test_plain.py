"""Two-column dictionaries, and plain text."""

import csv
import random

import pytest

from keblm_ray.errors import InputError
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.text import Text

ROWS = [("D1", "Thyroid"), ("D2", "cancer, breast; male"), ("D2", 'the "big" one'), ("D3", "a|b")]


def names(file):
    return [tuple(row.values()) for row in name_source(file).read().tables["names"].to_pylist()]


@pytest.mark.parametrize("seed", range(40))
def test_two_columns_however_they_are_saved(tmp_path, seed):
    rng = random.Random(seed)
    header = rng.choice([(), ("ID", "Name"), ("DiseaseID", "Begriff"), ("concept_id", "name")])
    rows = [header, *ROWS[:2], rng.choice([(), ("", "")]), *ROWS[2:]]
    if header and rng.random() < 0.5:
        rows = [row[::-1] for row in rows]
    rows = rng.choice([[], [("Our terms",), ()]]) + rows
    file = tmp_path / f"names.{rng.choice(['csv', 'TSV', 'txt'])}"
    with file.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as stream:
        csv.writer(stream, delimiter=rng.choice(",;\t")).writerows(rows)
    assert names(file) == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("D1;a, b\nD2;c, d\nD3;e\n", [("D1", "a, b"), ("D2", "c, d"), ("D3", "e")]),
        ("D1|D9,a\nD2|D8,b\n", "either of two separators.*the key delimiter"),
        ("term,synonym\nfever,pyrexia\n", "line 1: this may be a header or a row"),
        ("A,first\nB,title\nC,last\n", "line 2: this may be a header or a row"),
        ("D1,a\nX.1,Title\nD2,b\n", [("D1", "a"), ("X.1", "Title"), ("D2", "b")]),
        ("D1,a\nID,Name\nD2,b\n", "line 2: this looks like a header, below a row"),
        ("omim,name\n100100,a\n", [("100100", "a")]),
        ("D1||a|b\n", [("D1", "a"), ("D1", "b")]),
        (
            "fever,high temperature\ncough,tussis\n",
            [("fever", "high temperature"), ("cough", "tussis")],
        ),
        ("FULL,Full code\nDNR,None\n", [("FULL", "Full code"), ("DNR", "None")]),
        ("Ours, 2020\nICD-10 Code,Description\nD1,a\n", [("D1", "a")]),
        ("name,concept\nhot,fever\n", [("fever", "hot")]),
        ("E11,Diabetes, type 2\nN20,a\nN21,b\n", "line 1: 3 cells"),
        ("ICD10,Diagnosis\nX00,a\nX01,b\n", [("X00", "a"), ("X01", "b")]),
        ("CPT4,Leistung\n99213,a\n", "line 1: this may be a header or a row.*header=true"),
        ("D1,Title\nD2,a\n", [("D1", "Title"), ("D2", "a")]),
        ("BRCA1,a\nTP53,b\n", [("BRCA1", "a"), ("TP53", "b")]),
        ("0010  Cholera, one\n0011  Cholera, two\n", "neither two columns"),
        ("MeSH2024,Term\nMESH:D1,a\n", "line 1: this may be a header or a row"),
        ("CPT4,Procedure\n1,a\n2,b\nNONE,c\n", "may be a header or a row"),
        ("BRCA1,a\nA2M,b\nC3,c\n", [("BRCA1", "a"), ("A2M", "b"), ("C3", "c")]),
        ("PAR1\ta\nPAR2\tb\n", [("PAR1", "a"), ("PAR2", "b")]),
        ("0010  Cholera, a\n0011  Cholera, b\n00320 Fever, c\n", "neither two columns"),
        ("key,term\nD1,a\n", [("D1", "a")]),
        ("Nummer;Begriff\nD1;a\nD2;b\n", "line 1: this may be a header or a row"),
        ("type 2 diabetes,D1\nfever,D2\n", "names first"),
        ("D1,a\nD2,b\nD3,c, d\n", "line 3: 3 cells"),
        ("code,term,type\nD1,a,x\n", "neither two columns"),
        ("fever\ncough\n", "neither two columns"),
        ("", "is empty"),
    ],
)
def test_what_is_clear_is_read_and_what_is_not_is_named(tmp_path, content, expected):
    (file := tmp_path / "names.txt").write_text(content)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            names(file)
    else:
        assert names(file) == expected


@pytest.mark.parametrize(
    ("document", "expected"),
    [("line", ["One", "two.", "Three."]), ("paragraph", ["One two.", "Three."])],
)
def test_text_is_documents(tmp_path, document, expected):
    (tmp_path / "a.txt").write_bytes("\ufeff\r\nOne \r\ntwo.\r\n \r\nThree.".encode())
    (tmp_path / "b.txt").write_text("Three.\n")
    (tmp_path / "blank.txt").write_text("")
    (tmp_path / "README.txt").write_text("About these files.\n")
    reading = Text(path=str(tmp_path), document=document).read()
    assert reading.tables["documents"]["text"].to_pylist() == expected
    assert reading.tally.dropped == {"repeated row of documents": 1}


def test_a_folder_has_a_document_in_each_file_and_one_file_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_text("One\r\ntwo.\r\n\r\nThree.")
    folder, file = Text(path=str(tmp_path)), Text(path=str(tmp_path / "a.txt"))
    assert folder.read().tables["documents"]["text"].to_pylist() == ["One two. Three."]
    assert file.read().tables["documents"]["text"].to_pylist() == ["One", "two.", "Three."]
    keys = Text.content_keys()
    assert folder.model_dump(include=keys) != file.model_dump(include=keys)


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("notes.csv", "note\nOne.\n", "table"),
        ("notes.jsonl", '{"doc_id": "1", "text": "One."}\n', "table"),
        ("notes.txt", '\ufeff[\n {"text": "One."}]\n', "table"),
        ("notes.txt", '"ID"|"Text"\r\n1|One.\r\n', "table"),
        ("notes.txt", '<?xml version="1.0"?>\n<PubmedArticleSet/>\n', "pubmed"),
    ],
)
def test_a_table_is_text_only_on_request(tmp_path, name, content, format):
    (file := tmp_path / name).write_bytes(content.encode())
    with pytest.raises(InputError, match=f"not text. .* {format}. .* the key document"):
        Text(path=str(file)).read()
    assert len(Text(path=str(file), document="file").read().tables["documents"]) == 1


@pytest.mark.parametrize("line", ["Text", "{name} has text, or not", "[**2101**], see text", "<5"])
def test_a_text_that_begins_oddly_is_no_table(tmp_path, line):
    (file := tmp_path / "a.txt").write_text(f"{line}\n")
    assert Text(path=str(file)).read().tables["documents"]["text"].to_pylist() == [line]


def test_a_file_without_empty_lines_is_not_one_endless_paragraph(tmp_path):
    (tmp_path / "a.txt").write_text(f"{'x' * 1000}\n" * 1200)
    with pytest.raises(InputError, match="line 1001: this paragraph has over"):
        Text(path=str(tmp_path), document="paragraph").read()


def test_a_refused_dictionary_is_read_as_its_message_says(tmp_path):
    (file := tmp_path / "names.txt").write_text("term;synonym, long\nfever;hot, dry\n")
    with pytest.raises(InputError, match=r"concept_id=1 with header=true.*the key delimiter"):
        names(file)
    keys = {"columns": {"concept_id": 1, "name": 2}, "header": True, "delimiter": ";"}
    assert names({"path": file, **keys}) == [("fever", "hot, dry")]
