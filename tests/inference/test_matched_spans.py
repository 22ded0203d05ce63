"""`annotate` without a tagger: its files, and their way back into a task."""

import csv
import json
import random
import stat
from pathlib import Path

import openpyxl
import pytest
from playwright.sync_api import sync_playwright

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.linking.patterns import Patterns
from keblm_ray.store.location import cache_folder
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.spans import read_spans
from tests.report.test_report import CHROMIUM

NAMES = {"D1": "pneumonia", "D2": "headache", "D3": "seizures", "D4": "chest pain", "D5": "pain"}
NOTES = {
    "a": "The film shows no pneumonia. She denies headache. Her brother had seizures.",
    "007": "Seen today.\r\n\r\n- She has had chest\r\npain, and pain in the knee.\r\n"
    "=HYPERLINK(1) gave 🙂 Émile headaches.",
    "empty": "",
    "well": "She is well.",
}


def write_csv(file, rows, delimiter=","):
    with Path(file).open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)


def read_sheet(file):
    if file.endswith(".xlsx"):
        header, *rows = openpyxl.load_workbook(file).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with Path(file).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t" if file.endswith(".tsv") else ","))


def save_sheet(file, rows):
    table = [list(rows[0]), *([row.get(column) for column in rows[0]] for row in rows)]
    if not file.endswith(".xlsx"):
        return write_csv(file, table, ";")
    workbook = openpyxl.Workbook()
    for row in table:
        workbook.active.append(row)
    for cell in (cell for row in workbook.active for cell in row if cell.data_type == "f"):
        cell.data_type = "s"
    return workbook.save(file)


def labels(file):
    return [
        (document.id, " ".join(mark.text_in(document.text).split()), mark.id_cell)
        for document in read_spans(SplitFiles(file))
        for mark in document.annotations
    ]


@pytest.fixture
def annotate(keblm):
    write_csv("names.csv", [("concept_id", "name"), *NAMES.items()])
    write_csv("notes.csv", [("id", "text"), *NOTES.items()])

    def run(*options, notes="notes.csv", status=0):
        command = "annotate", "backbone", notes, "--dictionary", "names.csv", *options
        out, err = keblm(*command, status=status)
        return err if status else [json.loads(line) for line in out.splitlines()]

    return run


def test_names_are_found_and_negated_without_a_tagger_or_vectors(annotate):
    found = annotate()
    pneumonia, *others = found[0]["spans"]
    assert pneumonia == {
        **{"start": 18, "end": 27, "type": "entity", "text": "pneumonia", "concept_id": "D1"},
        **{"label": "pneumonia", "confidence": 0.96, "decision": "accept", "negated": True},
    }
    assert [(span["concept_id"], span["negated"]) for span in others] == [
        ("D2", True),
        ("D3", False),
    ]
    assert not (cache_folder() / "dictionaries/vectors").exists()
    python = keblm_ray.load("backbone").annotate(NOTES.values(), dictionary="names.csv")
    assert [list(map(vars, spans)) for spans in python] == [row["spans"] for row in found]


def test_nesting_and_decisions_follow_the_options(annotate):
    def second(*options):
        return [(span["concept_id"], span["decision"]) for span in annotate(*options)[1]["spans"]]

    assert second() == [("D4", "accept"), ("D5", "accept"), ("D2", "review")]
    assert second("--nested", "--accept-at", "0.9") == [
        (id, "accept") for id in ("D4", "D5", "D5", "D2")
    ]
    assert {decision for _, decision in second("--accept-at", "0.99")} == {"review"}


def test_the_patterns_are_built_once_and_again_if_damaged(annotate, monkeypatch):
    expected = annotate()
    with monkeypatch.context() as patch:
        patch.setattr(Patterns, "of", None)
        assert annotate() == expected
    for file in Path(cache_folder().path).rglob("patterns.arrow"):
        file.write_bytes(file.read_bytes().replace(b"\0\0\1", b"\0\0\2"))
    assert annotate() == expected


def test_mistakes_are_named(annotate, keblm):
    assert "should end in .html" in annotate("--out", "spans.txt", status=2)
    assert "a file that is read" in annotate("--out", "notes.csv", "--force", status=2)
    assert "give one" in keblm("annotate", "backbone", "notes.csv", status=2).err
    corpus = "annotate", "backbone", "--corpus", "notes.csv", "--out", "spans.csv"
    assert "it is a folder" in keblm(*corpus, status=2).err
    with pytest.raises(InputError, match="goes in dictionary="):
        keblm_ray.load("backbone").annotate(["pain"], "names.csv")


@pytest.mark.parametrize("out", ["s.csv", "s.tsv", "s.xlsx"])
def test_a_sheet_has_a_row_for_each_span_with_its_sentence(annotate, out):
    annotate("--out", out)
    rows, escape = read_sheet(out), "" if out.endswith("xlsx") else "'"
    assert [(row["id"], row["concept_id"], row["negated"]) for row in rows] == [
        *(("a", "D1", "true"), ("a", "D2", "true"), ("a", "D3", "false")),
        *(("007", id, "false") for id in ("D4", "D5", "D2")),
    ]
    assert rows[1]["sentence"] == "She denies headache."
    assert rows[-1]["sentence"] == f"{escape}=HYPERLINK(1) gave 🙂 Émile headaches."
    assert NOTES["007"][int(rows[-1]["start"]) : int(rows[-1]["end"])] == "headaches"


@pytest.mark.parametrize("out", ["s.csv", "s.xlsx", "s.html", "s.jsonl"])
def test_an_output_is_private_and_is_kept_once_edited(annotate, out):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(NOTES["a"])
    Path("notes/a.txt").chmod(0o600)
    file = Path("notes", out)
    for _ in range(2):  # The second time, it lies among the notes.
        annotate("--out", str(file), notes="notes")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text("reviewed")
    assert "--force" in annotate("--out", str(file), notes="notes", status=2)
    annotate("--out", str(file), "--force", notes="notes")
    assert file.read_bytes() != b"reviewed"


def test_json_lines_in_a_file_are_what_is_printed(annotate):
    for options in ([], ["--with-text"]):
        annotate("--out", "s.jsonl", *options)
        assert list(map(json.loads, Path("s.jsonl").read_text().splitlines())) == annotate(*options)
    assert [row["text"] for row in annotate("--with-text")] == list(NOTES.values())


@pytest.mark.parametrize("out", ["s.csv", "s.tsv", "s.xlsx", "s.jsonl"])
def test_any_output_reads_back_as_its_spans(annotate, out):
    rng = random.Random(0)
    pieces = [*NAMES.values(), "no", "Dr.", ".", ",", "\n", "\r\n\r\n", "- ", "=", '"', "é", "\x0c"]
    notes = [" ".join(rng.choices(pieces, k=rng.randrange(40))) for _ in range(60)]
    notes.append(("chest pain and " + "so on " * 110) * 50)  # No cell holds this sentence.
    write_csv("notes.csv", [("id", "text"), *enumerate(notes)])
    found = annotate("--nested")
    annotate("--nested", "--with-text", "--out", out)
    expected = [
        (row["id"], " ".join(span["text"].split()), span["concept_id"])
        for row in found
        for span in sorted(row["spans"], key=lambda span: (span["start"], span["end"]))
    ]
    assert labels(out) == expected
    texts = ["".join(document.text.split()) for document in read_spans(SplitFiles(out))]
    assert "".join(texts) == "".join("".join(notes).split())


@pytest.mark.parametrize("out", ["s.csv", "s.xlsx"])
def test_a_reviewed_sheet_gives_the_corrected_spans(annotate, out):
    annotate("--out", out)
    film, denies, _, chest, knee, emile = read_sheet(out)
    save_sheet(
        out,
        [
            emile | {"decision": "reject"},
            knee | {"text": "Pain in the knee", "concept_id": "D6"},
            chest | {"text": "pain", "concept_id": "D5"},
            film | {"concept_id": "D9"},
            film | {"text": "film", "concept_id": None},
            denies | {"text": None},
            {"text": "She", "concept_id": "P", "sentence": "She denies headache."},
            {"id": "well", "text": "well", "concept_id": "W", "sentence": "She is well."},
        ],
    )
    assert labels(out) == [
        *(("007", "pain", "D5"), ("007", "pain in the knee", "D6")),
        *(("a", "film", ""), ("a", "pneumonia", "D9"), ("a", "She", "P"), ("well", "well", "W")),
    ]
    _, first, _ = read_spans(SplitFiles(out))
    assert first.text == "The film shows no pneumonia.\n\nShe denies headache."


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (["ache", "D", "She has pain."], "line 2: its text is not in its sentence"),
        (["pain", "D", "Some pain here, and pain there."], "line 2: .* several times"),
        (["pain", "D", ""], "line 2: it needs its sentence"),
    ],
)
def test_a_row_that_cannot_be_placed_is_refused(tmp_path, row, problem):
    write_csv(tmp_path / "s.csv", [["text", "concept_id", "sentence"], row])
    with pytest.raises(InputError, match=problem):
        labels(str(tmp_path / "s.csv"))


@pytest.mark.parametrize("out", ["s.xlsx", "s.jsonl"])
def test_corrected_spans_go_straight_into_finetune_and_evaluate(annotate, keblm, out):
    annotate("--with-text", "--out", out)
    names = "dictionary: names.csv\n"
    Path("annotation.yaml").write_text(f"task: annotation\ndev: {out}\n{names}")
    scored = keblm("evaluate", "annotation.yaml", "--model", "backbone")
    assert json.loads(scored.out)["dev"]["f1"] == 1
    assert "--with-text" not in scored.err
    for task, more in (("tagging", ""), ("linking", names)):
        Path("task.yaml").write_text(f"task: {task}\ntrain: {out}\ndev: {out}\nepochs: 1\n{more}")
        keblm("finetune", "task.yaml", "--model", "backbone", "--out", task)
    assert keblm_ray.load("linking").annotate(["no seizures"])[0][0].concept_id == "D3"


def test_a_sheet_says_that_it_lacks_the_other_sentences(annotate, keblm):
    annotate("--out", "s.csv")
    Path("task.yaml").write_text("task: annotation\ndev: s.csv\ndictionary: names.csv\n")
    assert "annotate --with-text" in keblm("evaluate", "task.yaml", "--model", "backbone").err


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_in_a_browser(annotate):
    hostile = "</div><img src=x onerror=alert(1)><script>alert(2)</script>{{ 7*7 }} &amp; \"'"
    notes = NOTES | {hostile: f"\n  {hostile} pain in knee\tand chest pain in knee {'x' * 300}"}
    write_csv("notes.csv", [("id", "text"), *notes.items()])
    write_csv("names.csv", [("concept_id", "name"), *NAMES.items(), (hostile, "pain in knee")])
    annotate("--nested", "--out", "page.html")
    address, events = Path("page.html").absolute().as_uri(), []
    with sync_playwright() as playwright:
        closed = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=closed).new_page()
        for event in ("request", "dialog", "console", "pageerror"):
            page.on(event, events.append)
        page.goto(address)
        assert [event.url for event in events] == [address]
        assert page.locator("script, img").count() == 0
        assert page.locator("article h2").all_text_contents() == list(notes)
        assert page.locator("#d1 .tag").all_inner_texts() == [
            *("negated pneumonia D1", "negated headache D2", "seizures D3"),
        ]
        assert page.locator("#d2 mark mark").all_text_contents() == ["pain", "pain"]
        assert page.locator("#d2 .tag").last.text_content() == "review headache D2"
        assert hostile in page.text_content("#concepts")

        page.uncheck("#tags")
        page.set_viewport_size({"width": 360, "height": 2000})
        shown = page.locator(".text").all_inner_texts()
        assert shown == [text.replace("\r\n", "\n") for text in notes.values()]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.uncheck("#plain")
        assert page.locator("article:visible").count() == 3
