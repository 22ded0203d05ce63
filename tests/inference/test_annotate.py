"""From documents to ids."""

import json
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keblm_ray
from tests.ontology import term_id
from tests.tasks.corpora import write_tasks

DEFINED = "the big kidney (BK) has BK"
TEXTS = [DEFINED, "the bent kidney (BK) has BK", "has BK", "", "🙂 肾 (é) has small heart"]


@pytest.fixture
def annotate(keblm):
    """The tagger learns to find "BK", and any two words from the dictionary."""
    write_tasks(Path())
    sentences = [
        f"the\tO\n{word}\tB-X\n{part}\tI-X\n(\tO\nBK\tB-X\n)\tO\nhas\tO\nBK\tB-X\n\n"
        "has\tO\nno\tO\nBK\tB-X\n\n"
        f"has\tO\nBK\tB-X\n\n?\tO\n(\tO\ne\tO\n)\tO\nhas\tO\n{word}\tB-X\n{part}\tI-X\n"
        for word in ("big", "bent", "small")
        for part in ("kidney", "heart")
    ]
    for split in ("train", "dev"):
        Path(f"{split}.tsv").write_text("\n".join(sentences))
    splits = "train=train.tsv", "dev=dev.tsv", "test=null", "epochs=20"
    keblm("finetune", "tagging.yaml", "--model", "backbone", "--out", "tagger", *splits)

    def run(file, *more, status=0):
        options = "--tagger", "tagger", "--dictionary", "terms.obo", *more
        out, err = keblm("annotate", "backbone", file, *options, status=status)
        return err if status else [json.loads(line) for line in out.splitlines()]

    return run


def test_an_abbreviation_means_what_its_own_document_says(annotate):
    Path("in.txt").write_text("".join(f"{text}\n" for text in TEXTS))
    found = annotate("in.txt")
    assert [each["id"] for each in found] == ["1", "2", "3", "4", "5"]
    big, bent, undefined, empty, odd = (each["spans"] for each in found)
    assert big[-1] == {
        **{"start": 24, "end": 26, "type": "X", "text": "BK", "concept_id": term_id(0, 0)},
        **{"label": "Enlarged renal", "confidence": 0.96, "decision": "accept", "negated": False},
    }
    assert [each["concept_id"] for each in bent] == [term_id(4, 0)] * 3
    assert undefined[0]["decision"] != "accept"
    assert (empty, odd[-1]["text"], odd[-1]["concept_id"]) == ([], "small heart", term_id(1, 1))

    python = keblm_ray.load("backbone").annotate(TEXTS, keblm_ray.load("tagger"), "terms.obo")
    assert [list(map(vars, spans)) for spans in python] == [each["spans"] for each in found]


def test_a_tagger_has_negation_and_inner_spans_too(annotate, keblm):
    Path("more.csv").write_text("concept_id,name\nK,kidney\n")
    options = "--dictionary", "more.csv", "--nested"
    Path("in.txt").write_text("the big kidney (BK) has BK\nhas no BK\n")
    nested, denied = (row["spans"] for row in annotate("in.txt", *options))
    assert [(span["text"], span["type"]) for span in nested[:2]] == [
        ("big kidney", "X"),
        ("kidney", "X"),
    ]
    assert (nested[-1]["negated"], denied[-1]["negated"]) == (False, True)
    own = keblm("annotate", "tagger", "in.txt", "--dictionary", "terms.obo").out.splitlines()
    assert json.loads(own[1])["spans"][-1]["type"] == "X"


def test_a_folder_of_notes_gives_a_document_for_each_file(annotate):
    note = "the big kidney (BK)\r\n\r\nhas BK\r\n"
    Path("notes").mkdir()
    Path("notes/a.txt").write_bytes(note.encode())
    Path("notes/b.txt").write_text("has BK")
    first, second = annotate("notes")
    assert (first["id"], second["id"]) == ("a.txt", "b.txt")
    last = first["spans"][-1]
    assert (last["start"], last["concept_id"]) == (note.rindex("BK"), term_id(0, 0))
    assert second["spans"][0]["decision"] != "accept"
    lines = annotate("notes", "--document", "line")
    assert [(row["file"], row["line"]) for row in lines[-2:]] == [("a.txt", 3), ("b.txt", 1)]


def test_documents_keep_their_ids(annotate, keblm):
    Path("a.csv").write_text(f"Text,ID,note\n{DEFINED},007,n1\n")
    Path("b.jsonl").write_text(json.dumps({"doc_id": 12, "text": DEFINED}))
    pq.write_table(pa.table({"id": [date(2020, 1, 2)], "text": [DEFINED]}), "c.parquet")
    Path("d.txt").write_text("\n99|t|the big kidney\n99|a|(BK) has BK\n99\t0\t3\tthe\tX\tD1\n")
    ids = {"a.csv": "007", "b.jsonl": "12", "c.parquet": "2020-01-02", "d.txt": "99"}
    for file, id in ids.items():
        [found] = annotate(file)
        assert (found["id"], found["spans"][-1]["start"]) == (id, 24)
        assert json.loads(keblm("predict", "tagger", file).out)["id"] == id
    assert annotate("a.csv", "--id-column", "note")[0]["id"] == "n1"
    assert json.loads(keblm("predict", "tagger", "a.csv", "--id-column", "note").out)["id"] == "n1"

    assert "has no column pmid" in annotate("a.csv", "--id-column", "pmid", status=2)
    assert "no header with body" in annotate("a.csv", "--column", "body", status=2)
    assert "a task of tagging" in annotate("a.csv", "--tagger", "backbone", status=2)
    assert "--tagger: no/such is neither" in annotate("a.csv", "--tagger", "no/such", status=2)
