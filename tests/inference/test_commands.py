"""`embed`, `predict` and `explain`."""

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

from tests.stock import load_stock, stock_states
from tests.tasks.corpora import predictions, write_tasks

LINES = [
    "small heart",
    "",
    "liver " * 200_000,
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
    keblm("embed", str(runs()), "in.txt.gz", "--out", "v.parquet")
    table = pq.read_table("v.parquet").to_pydict()
    assert table["text"] == LINES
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
