"""`embed`, `predict` and `explain`."""

import csv
import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from rich.text import Text
from transformers import AutoConfig

import keblm_ray
from tests.stock import load_stock, stock_states
from tests.tasks.corpora import predictions, write_tasks

LINES = [
    "small heart",
    "",
    "liver " * 100_000,
    "肾 囊\u2028肿",
    "small heart",
    " ",
    "big\x0ckidney",
    "",
]


def answers(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def finetune(keblm, runs, task, epochs):
    write_tasks(Path())
    keblm("finetune", f"{task}.yaml", "--model", str(runs()), "--out", "tuned", f"epochs={epochs}")


def test_embed_keeps_the_order_of_its_lines(keblm, runs, monkeypatch):
    monkeypatch.setattr("keblm_ray.inference.texts.TEXTS_AT_ONCE", 3)
    Path("in.txt.gz").write_bytes(gzip.compress("".join(f"{x}\r\n" for x in LINES).encode()))
    expected = np.stack([each[0] for each in stock_states(runs(), [x[:999] for x in LINES])])
    keblm("embed", str(runs()), "in.txt.gz", "--out", "new/v.npy")
    np.testing.assert_allclose(np.load("new/v.npy"), expected, atol=1e-4)
    described = map(json.loads, Path("new/v.rows.jsonl").read_text().splitlines())
    assert [row for row in described if row["truncated"]] == [
        {"row": 2, "line": 3, "truncated": True}
    ]
    assert "Cut 1 of" in keblm("embed", str(runs()), "in.txt.gz", "--out", "v.parquet").err
    table = pq.read_table("v.parquet").to_pydict()
    assert table["text"] == LINES
    assert table["truncated"] == [len(line) > 999 for line in LINES]
    np.testing.assert_allclose(table["vector"], expected, atol=1e-4)


def test_an_empty_file_has_no_vectors_and_a_bad_one_leaves_the_old(keblm):
    Path("in.txt").write_bytes(b"a\rb\r")
    keblm("embed", "backbone", "in.txt", "--out", "v.npy")
    assert len(np.load("v.npy")) == 2
    Path("in.txt").write_text("")
    keblm("embed", "backbone", "in.txt", "--out", "v.npy")
    Path("in.txt").write_bytes(b"caf\xe9\n")
    assert "not UTF-8" in keblm("embed", "backbone", "in.txt", "--out", "v.npy", status=2).err
    assert np.load("v.npy").shape == (0, 32)
    assert ".npy or .parquet" in keblm("embed", "backbone", "in.txt", "--out", "v", status=2).err
    assert "does not exist" in keblm("embed", "backbone", "gone", "--out", "v.npy", status=2).err


def test_embed_reads_a_table_and_a_folder_as_predict_does(keblm):
    expected = keblm_ray.load("backbone").embed(["big kidney", "small\nheart"])
    Path("in.csv").write_text('id,text\n1,big kidney\n2,"small\nheart"\n')
    keblm("embed", "backbone", "in.csv", "--out", "v.npy")
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)
    assert [json.loads(row)["id"] for row in Path("v.rows.jsonl").read_text().splitlines()] == [
        *"12"
    ]

    Path("notes").mkdir()
    Path("notes/a.txt").write_text("big kidney")
    Path("notes/b.txt").write_text("small\nheart")
    for out in "notes/v.parquet", "notes/v.npy", "notes/v.parquet":  # Neither becomes an input.
        keblm("embed", "backbone", "notes", "--out", out)
    table = pq.read_table("notes/v.parquet").to_pydict()
    assert table["id"] == table["file"] == ["a.txt", "b.txt"]
    np.testing.assert_allclose(table["vector"], expected, atol=1e-5)

    keblm("embed", "backbone", "notes/b.txt", "--out", "v.npy")
    assert not Path("v.rows.jsonl").exists()


def test_the_cut_begins_at_the_first_token_that_does_not_fit(keblm, caplog):
    model, room = (
        keblm_ray.load("backbone"),
        AutoConfig.from_pretrained("backbone").max_position_embeddings - 2,
    )
    texts = ["big " * (room - 1) + "heart", "big " * room + "heart", "big " * room + "liver"]
    whole, cut, other = model.embed(texts)
    assert model.truncation.rows == [1, 2]
    assert "2 of the inputs had over" in caplog.text
    np.testing.assert_allclose(cut, other, atol=1e-6)
    assert not np.allclose(whole, cut, atol=1e-6)


def test_link_marks_the_mentions_that_it_cuts(keblm):
    link, long = ("link", "backbone", "--dictionary", "terms.obo"), "big kidney " * 40
    printed = keblm(*link, "small heart", long)
    assert [row.get("truncated") for row in answers(printed)] == [None, True]
    assert "Cut 1 of the rows" in printed.err
    Path("in.csv").write_text(f"term\nsmall heart\n{long}\n")
    printed = keblm(*link, "--csv", "in.csv", "--column", "term")
    assert [row[-1] for row in csv.reader(io.StringIO(printed.out))] == [
        "term_truncated",
        "",
        "true",
    ]
    assert "Cut 1 of the rows" in printed.err


@pytest.mark.parametrize(
    ("command", "out"),
    [
        ("link backbone --dictionary terms.obo --csv in.csv --column name", "out.csv"),
        ("link backbone --dictionary terms.obo --csv in.csv --column name", "out.xlsx"),
        ("map backbone in.csv --dictionary terms.obo", "out.sssom.tsv"),
    ],
)
def test_a_sheet_is_as_private_as_its_input_and_its_review_is_kept(keblm, command, out):
    Path("in.csv").write_text("concept_id,name\nC1,big kidney\n")
    Path("in.csv").chmod(0o600)
    arguments = *command.split(), "--out", out
    for _ in range(2):
        keblm(*arguments)
    assert Path(out).stat().st_mode & 0o777 == 0o600
    Path(out).write_text("reviewed")
    assert "--force" in keblm(*arguments, status=2).err
    assert Path(out).read_text() == "reviewed"
    keblm(*arguments, "--force")
    assert Path(out).read_bytes() != b"reviewed"


def test_vectors_and_redirected_answers_are_as_private_as_their_input(keblm, monkeypatch):
    Path("in.csv").write_text("id,text\n1,big kidney\n")
    Path("in.csv").chmod(0o600)
    keblm("embed", "backbone", "in.csv", "--out", "v.npy")
    with Path("linked.csv").open("w") as redirected, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", redirected)
        keblm(
            "link", "backbone", "--dictionary", "terms.obo", "--csv", "in.csv", "--column", "text"
        )
    modes = {Path(name).stat().st_mode & 0o777 for name in ("v.npy", "v.rows.jsonl", "linked.csv")}
    assert modes == {0o600}


def test_pairs_get_the_probabilities_of_the_stock_model(keblm, runs):
    finetune(keblm, runs, "pairs", 4)
    found = answers(keblm("predict", "tuned", "pairs-test.tsv"))
    assert [each["label"] for each in found] == [x["predicted"] for x in predictions(Path("tuned"))]

    pairs = [line.split("\t")[:2] for line in Path("pairs-test.tsv").read_text().splitlines()[1:]]
    names = load_stock(Path("tuned"))
    head = safetensors.torch.load_file("tuned/model/heads/task.safetensors")
    inputs = names["tokenizer"](pairs, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = names["model"](**inputs).last_hidden_state[:, 0] @ head["weight"].T + head["bias"]
    for own, expected in zip(found, logits.softmax(1).tolist(), strict=True):
        by_label = dict(zip(["maybe", "no", "yes"], expected, strict=True))
        assert own["probabilities"] == pytest.approx(by_label, abs=1e-4)

    Path("in.txt").write_text(f"\n{'kidney ' * 999}\t肾\n" + "\t".join(pairs[0]))
    empty, long, last = answers(keblm("predict", "tuned", "in.txt"))
    assert empty == {"line": 1, "label": None, "probabilities": {}}
    assert (long["truncated"], "truncated" in last) == (True, False)
    assert sum(long["probabilities"].values()) == pytest.approx(1)
    assert last["probabilities"] == pytest.approx(found[0]["probabilities"], abs=1e-5)

    Path("in.csv").write_text("b,a\n{1},{0}\n".format(*pairs[0]))
    [own] = answers(keblm("predict", "tuned", "in.csv", "--column", "a", "--column", "b"))
    assert own["probabilities"] == pytest.approx(last["probabilities"], abs=1e-5)
    assert "no header with sentence1" in keblm("predict", "tuned", "in.csv", status=2).err
    assert "twice" in keblm("predict", "tuned", "in.csv", "--column", "a", status=2).err
    assert "line 1: expected two texts" in keblm("predict", "tuned", "recipe.yaml", status=2).err


def test_spans_have_offsets_into_the_text_as_it_was(keblm, runs):
    finetune(keblm, runs, "tagging", 5)
    text = "  the\u00a0KIDNEY  has x0 Enlarged \t Rénal "
    expected = [
        {"start": 6, "end": 12, "type": "MicroBatch", "text": "KIDNEY"},
        {"start": 21, "end": 37, "type": "Finding", "text": "Enlarged \t Rénal"},
    ]
    long = "🙂 肾 " + text * 300
    Path("in.txt").write_text(f"\n{text}\n\u200b\n{long}\n")
    empty, own, _, many = answers(keblm("predict", "tuned", "in.txt"))
    assert (empty, own) == ({"line": 1, "spans": []}, {"line": 2, "spans": expected})
    assert all(long[x["start"] : x["end"]] == x["text"] for x in many["spans"])
    assert many["spans"][-1]["end"] > len(long) - len(text)

    Path("in.csv").write_text(f'id,text\n1,"{text}"\n2,{text}\n')
    Path("in.jsonl").write_text(json.dumps({"text": text}))
    for file, rows in (("in.csv", 2), ("in.jsonl", 1)):
        assert [x["spans"] for x in answers(keblm("predict", "tuned", file))] == [expected] * rows


def test_explain_for_a_program_and_for_a_person(keblm, runs, monkeypatch):
    [piped] = answers(keblm("explain", str(runs()), "big kidney"))
    means = np.mean(piped["weights"], axis=0)
    assert answers(keblm("explain", str(runs()), ""))[0]["tokens"] == ["[CLS]", "[SEP]"]
    assert "no fusion to explain" in keblm("explain", "backbone", "big", status=2).err
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    lines = Text.from_ansi(keblm("explain", str(runs()), "big kidney").out).plain.splitlines()
    assert lines[0].split() == ["token", *piped["adapters"]]
    assert lines[4].split()[1::2] == [f"{weight:.0%}" for weight in means[2]]


def test_what_predict_prints_is_not_linked_as_mentions(keblm, monkeypatch):
    printed = json.dumps({"text": "big kidney", "spans": []}).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(printed)))
    assert "use `annotate`" in keblm("link", "backbone", "--dictionary", "terms.obo", status=2).err
