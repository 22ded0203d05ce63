"""Which files of a path are read, and what one text of them is."""

import gzip
import json
import logging
import os
import random
import textwrap

import pytest

from keblm_ray.errors import InputError
from keblm_ray.inference.text_files import TextFiles
from keblm_ray.inference.texts import Columns, TextReader
from keblm_ray.store import Location
from tests.sources.readings import workbook, zipped
from tests.sources.test_pubmed import article, articles

NOTE = "He has myotonic dystrophy (DM).\n\nHis DM is worse. He also has colorectal\ncancer.\n"
TABLE = workbook(a=[["id", "text"], ["w1", "cough"]])


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def rows(files, path="", links=None, **keys):
        root = tmp_path / "notes"
        root.mkdir(exist_ok=True)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            data = content.encode() if isinstance(content, str) else content
            (root / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        for name, target in (links or {}).items():
            (root / name).symlink_to(target)
        reader = TextReader(Columns([], None), **keys)
        found = TextFiles.find(Location.of(root / path)).checked_rows(reader)
        return [(row.file, row.line, row.id, *row.texts) for row in found]

    return rows


def test_a_folder_gives_each_file_as_it_is_stored(read, tmp_path):
    windows = NOTE.replace("\n", "\r\n")
    files = {"a.txt": NOTE, "b/a.TXT.gz": f"\ufeff{windows}", "c": "", "d.md": "One\nTwo"}
    texts = {**files, "b/a.TXT.gz": windows}
    assert read(files) == [(name, 1, name, text) for name, text in texts.items()]
    assert read({}, "*.md") == [("d.md", 1, "d.md", "One\nTwo")]
    assert read({}, "*.md", document="line") == [("d.md", 1, None, "One"), ("d.md", 2, None, "Two")]
    assert read({}, "d.md", document="file") == [(None, 1, "d.md", "One\nTwo")]
    assert read({"e.rpt": NOTE}, "*.rpt") == [("e.rpt", 1, "e.rpt", NOTE)]
    archive = zipped(tmp_path / "n.zip", {"a.txt": NOTE, "b.txt": "x\ny"})
    assert [row[2:] for row in read({}, archive)] == [
        ("n.zip/a.txt", NOTE),
        ("n.zip/b.txt", "x\ny"),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["facioscapulohumeral muscular dystrophy", "cancer", "fever"],
        ["The patient has colorectal cancer now.", "p53 is mutated.", "", "He is well."],
        ["chest pain radiating to the left arm", "sob on exertion since last tuesday", "n/v"],
        ["Effects of aspirin on colorectal cancer", "A trial of statins in the elderly."],
        ["a long abstract. " * 20 + "that is cut", "and another."],
        ["one\rline", "two"],
        ["Aspirin: a review.", "Statins: a trial.", "Gout: an update."],
        ["HPI: cough.", "", "HPI: fever.", "", "Plan: rest.", "", "Exam: clear."],
        ["history", "allergies", "plan"],
        ["ALLERGIES", "FEVER", "DIAGNOSIS", "COUGH"],
        ["CHEST PAIN RADIATING TO THE LEFT ARM", "SHORT OF BREATH."],
        ["Findings: clear.", "Impression: normal.", "Findings: a mass.", "Impression: cancer."],
        ["Dear Dr Lee,", "He is well.", "Dear Dr Kim,", "She is ill."],
        ["by phone, text, or mail", "fever"],
    ],
)
def test_a_single_file_has_a_text_on_each_line(read, caplog, lines):
    assert [row[-1] for row in read({"a.txt": "\n".join(lines)}, "a.txt")] == lines
    assert "is one text. With --document file" in caplog.text


PROSE = (
    "This woman with myotonic dystrophy (DM) was admitted with chest pain. She has a history of "
    "pulmonary hypertension and of colorectal cancer, which was treated in 2019. An echocardiogram "
    "showed mitral stenosis, and she was started on furosemide at night."
)


@pytest.mark.parametrize(
    "note",
    [
        "S: Chest pain.\nO: BP 120/80.\nA: Myotonic dystrophy (DM).\nP: Follow DM.\n",
        "CC: chest pain\nHPI: 54F with mitral stenosis (MS).\nPMH: MS, HTN\n",
        "FINDINGS:\nMitral stenosis (MS).\n\nIMPRESSION:\nMS.\n",
        "HISTORY\nMitral stenosis (MS).\n\nPLAN\nTreat MS.\n",
        "# History\nMitral stenosis (MS).\n\n**Plan:** treat MS.\n",
        "Dear Dr Lee,\n\nHe has mitral stenosis (MS).\n\nHis MS is mild.\n",
        "She has a history of\nhypertension, which was treated with drugs in 2019.\n",
        textwrap.fill(PROSE, 140),
        textwrap.fill(PROSE.upper(), 70),
        textwrap.fill(PROSE, 70).replace("\n", "\r\r\n"),
        textwrap.fill(PROSE, 60) + "\n" + "=" * 80,
    ],
    ids=range(11),
)
def test_a_single_note_is_known_by_its_layout(read, note):
    assert read({"a.txt": note}, "a.txt") == [(None, 1, "a.txt", note)]


@pytest.mark.parametrize("content", [r"{\rtf1\ansi He has fever.\par}", "%PDF-1.4\nstream"])
def test_a_document_of_another_kind_is_no_note_whatever_its_name(read, content):
    with pytest.raises(InputError, match=r"b\.txt is PDF or RTF"):
        read({"a.txt": NOTE, "b.txt": content})


def test_the_checksums_of_a_download_are_no_note(read):
    files = {"a.txt": NOTE, "SHA256SUMS.txt": "ab12 a.txt", "md5sums": "ab12 a.txt"}
    assert [row[0] for row in read(files)] == ["a.txt"]


@pytest.mark.parametrize("seed", range(20))
def test_a_single_note_that_is_wrapped_is_one_text(read, seed):
    rng, words = random.Random(seed), NOTE.lower().replace(".", "").split()

    def paragraph():
        sentences = (" ".join(rng.choices(words, k=rng.randint(5, 25))) for _ in range(4))
        return " ".join(f"{sentence.capitalize()}." for sentence in sentences)

    width = rng.randint(40, 100)
    sections = (f"HISTORY:\n{textwrap.fill(paragraph(), width)}\n\n" for _ in range(3))
    for note in NOTE, "".join(sections):
        assert read({"a.txt": note}, "a.txt") == [(None, 1, "a.txt", note)]
    assert len(read({"a.txt": NOTE}, "a.txt", document="line")) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,cough\n\n2,"two\nlines"\nid,text\n\n,\n'),
        ("a.txt", 'ID\tText\n1\tcough\n2\t"two\nlines"\n'),
        ("a.txt", 'id|text\n1|cough\n2|"two\nlines"\n'),
        ("a.dat", '"id","text"\n1,cough\n2,"two\nlines"\n'),
        ("a.jsonl", '{"note_id": 1, "text": "cough"}\n\n{"note_id": 2, "text": "two\\nlines"}'),
        ("a.xlsx", workbook(a=[["id", "text"], [1, "cough"], [2, "two\nlines"], [("", "0")]])),
    ],
    ids=range(6),
)
def test_a_table_gives_its_rows(read, name, content):
    assert [row[2:] for row in read({name: content}, name)] == [("1", "cough"), ("2", "two\nlines")]


def test_a_single_note_with_sections_is_one_text(read):
    note = "CC: weakness\n\nHPI:\nMyotonic dystrophy (DM).\n\nAssessment/Plan:\n1. DM is worse.\n"
    assert read({"a.txt": note}, "a.txt") == [(None, 1, "a.txt", note)]


def test_a_pipe_and_an_empty_folder_are_refused(read, tmp_path):
    with pytest.raises(InputError, match="has no files of texts"):
        read({})
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is not a file or a folder"):
        read({}, tmp_path / "pipe")


def test_an_empty_row_between_others_keeps_them_in_step(read):
    rows = read({"a.csv": "text,ward\na,1\n,\nb,2\n"}, "a.csv")
    assert [row[1::2] for row in rows] == [(2, "a"), (3, ""), (4, "b")]


def test_pubmed_gives_each_citation_once(read):
    files = {"b/1.xml": articles(article(1, "Old.", "eye"), article(2, "Big.", "kidney"))}
    files |= {"a/2.xml.gz": articles(article(1, "New.", "eye")), "a/2.xml.gz.md5": ""}
    assert [row[2:] for row in read(files)] == [("2", "Big. kidney"), ("1", "New. eye")]


@pytest.mark.parametrize(
    ("files", "links", "names", "said"),
    [
        ({"2024/b.txt": "b"}, {"0-latest": "2024"}, ["2024/b.txt"], "0-latest/b.txt is"),
        ({}, {"0.txt": "a.txt"}, [], "0.txt is"),
        ({"sub/b.txt": "b"}, {"sub/loop": ".", "up": ".."}, ["sub/b.txt"], "a folder above it"),
        ({"../else/b.txt": "b"}, {"x": "../else", "y": "../else"}, ["x/b.txt"], "y/b.txt is"),
        ({"../blob": "b"}, {"x.txt": "../blob", "y.txt": "../blob"}, ["x.txt", "y.txt"], ""),
        ({"b.csv": "text\nb", "c.xlsx": TABLE}, {}, ["b.csv", "c.xlsx"], ""),
        ({"out/_corpus.json": "", "out/part-0-0.parquet": ""}, {}, [], "as earlier answers"),
        ({"README.txt": "x", "a.ann": "x", ".DS_Store": "x"}, {}, [], "README.txt and 1 more"),
        ({"licensed_nurses.txt": "x"}, {}, ["licensed_nurses.txt"], ""),
    ],
    ids=range(9),
)
def test_each_file_is_read_once_or_named(read, caplog, files, links, names, said):
    rows = read({"a.txt": "a", **files}, links=links)
    assert [row[0] for row in rows] == sorted(["a.txt", *names])
    assert said in caplog.text


@pytest.mark.parametrize(
    ("files", "links", "message"),
    [
        ({}, {"b.txt": "gone"}, "b.txt is a link to something that does not exist"),
        ({}, {"2023": "/gone/share"}, "2023 is a link to something"),
        ({}, {"b.txt": "b.txt"}, "b.txt is a link to something"),
        ({"meta.xml": "<a/>"}, {}, "meta.xml is of another kind"),
        ({"1.xml": "", "2.xml": ""}, {}, "a.txt is of another kind"),
        ({"b.csv": "text\nb", "b.xlsx": TABLE}, {}, "b.xlsx seems to be another form of b.csv"),
        ({"a.txt.gz": "a"}, {}, "a.txt.gz seems to be another form of a.txt"),
        ({"b.pdf": "%PDF"}, {}, "b.pdf cannot be read.*glob"),
        ({"2023.zip": "PK"}, {}, "2023.zip is not named as a text"),
        ({"index.csv": "file,age\na.txt,3"}, {}, "index.csv has no header with text"),
        ({"b.json": json.dumps({"name": "ours"})}, {}, "b.json has no header with text"),
        ({"b.txt": "café".encode("cp1252")}, {}, "b.txt, line 1: this is not UTF-8"),
        ({"b.txt": "cough\n".encode("utf-16-le")}, {}, "b.txt, line 1: this is not UTF-8"),
    ],
    ids=range(13),
)
def test_a_folder_that_cannot_be_read_whole_is_refused(read, files, links, message):
    with pytest.raises(InputError, match=message):
        read({"a.txt": "a", **files}, links=links)


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize(
    "header",
    [
        *("", "premise\thypothesis", "Sentence 1\tSentence 2", "text_a\ttext_b", "s1\ts2"),
        *("question\tcontext", "text\ttext_pair", "Befund\tFolgerung", "first\tsecond"),
    ],
)
def test_a_header_above_pairs_is_no_pair(read, name, header):
    pairs = [("He has a fever", "He is ill"), ("No cough today", "She coughs")]
    content = "\n".join(filter(None, [header, *map("\t".join, pairs)]))
    for path in name, "":
        assert [row[3:] for row in read({name: content}, path, are_pairs=True)] == pairs


def test_a_first_pair_of_single_words_is_a_pair(read):
    pairs = [("fever", "pyrexia"), ("hepatitis A", "hepatitis B"), ("cough", "tussis")]
    rows = read({"a.tsv": "\n".join(map("\t".join, pairs))}, "a.tsv", are_pairs=True)
    assert [row[3:] for row in rows] == pairs
