import json
import random
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from seqeval.metrics import f1_score
from seqeval.scheme import IOB2

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.model.loader import find_backbone
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import Passage, Tag, TypedSpan, spans_to_tags, tags_to_spans
from keblm_ray.tasks.tagging import Tagging, sliding_windows
from tests.backbones import CASED, save_backbone
from tests.ontology import PARTS, QUALITIES, WORDS

TASK = Tagging(format="conll")


def spans(tags, correct):
    words = [(2 * place, 2 * place + 1) for place in range(len(tags))]
    return tags_to_spans([Tag(tag[0], tag[2:]) for tag in tags], words, correct)


@pytest.mark.parametrize("correct", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_f1_is_seqevals(seed, correct):
    """Its default mode corrects spans, and its strict mode does not."""
    rng, tags = random.Random(seed), ["O", "B-a", "I-a", "B-b", "I-b"]
    gold = [rng.choices(tags, k=rng.randint(1, 12)) for _ in range(40)]
    predicted = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in row] for row in gold]
    data = TaskData({"test": [Passage("", "", "", (), tuple(spans(r, correct))) for r in gold]})
    ours = Evaluator(TASK, data, "test").score([spans(r, correct) for r in predicted])
    mode = {} if correct else {"mode": "strict", "scheme": IOB2}
    assert ours["f1"] == pytest.approx(f1_score(gold, predicted, **mode))


def test_of_spans_that_overlap_the_longest_trains():
    given = [TypedSpan(0, 6, "b"), TypedSpan(0, 13, "a"), TypedSpan(14, 17, "b")]
    passage = Passage.of_text("", "", "breast cancer genes", given)
    assert spans_to_tags(passage.spans, passage.words) == [("B", "a"), ("I", "a"), ("B", "b")]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_each_word_is_read_once_at_its_first_token(shared_project, model_type):
    tokenizer = find_backbone(str(shared_project(model_type).folder / "backbone")).tokenizer
    rng = random.Random(0)
    for _ in range(100):
        words = rng.choices([*WORDS, "zq" * 30, "\u200b", "心", "\n", "-"], k=rng.randint(0, 90))
        passage, limit = Passage.of_text("", "", " ".join([*words, "."]), []), rng.randint(3, 60)
        labels = list(range(len(passage.words)))
        windows = list(sliding_windows(passage, labels, tokenizer, limit, rng.random() < 0.5))
        batch = TASK.batch(windows, tokenizer)

        assert batch.labels.tolist() == labels
        assert batch.lengths.max() <= min(limit, tokenizer.max_length)
        assert batch.rows_per_text.min() > 0
        alone = tokenizer.pieces([f" {passage.text[a:b]}" for a, b in passage.words])
        assert all(
            not ids or ids[0] == id for ids, id in zip(alone, batch.ids[batch.rows], strict=True)
        )


def test_no_word_is_predicted_at_the_far_end_of_a_window(shared_project):
    tokenizer = find_backbone(str(shared_project().folder / "backbone")).tokenizer
    for count in range(1, 100):
        passage = Passage.of_text("", "", " ".join(["kidney"] * count), [])
        windows = sliding_windows(passage, [0] * count, tokenizer, 34)
        assert max(window.first_tokens.max() for window in windows) == min(count, 28) - 1


def write_brat(folder, documents):
    """Writes each text, in which braces mark the spans."""
    folder.mkdir()
    for number, marked in enumerate(documents):
        text, rows = "", []
        for place, part in enumerate(marked.replace("}", "{").split("{")):
            if place % 2:
                quoted = " ".join(part.splitlines())
                rows.append(f"T{place}\tFinding {len(text)} {len(text + part)}\t{quoted}\n")
            text += part
        (folder / f"{number}.txt").write_bytes(text.encode())
        (folder / f"{number}.ann").write_text("".join(rows))
    return Tagging(format="brat", train=str(folder))


def marked_texts(data):
    passages = data.splits["train"] + data.splits["dev"]
    return sorted(one.text[start:end] for one in passages for start, end, _ in one.spans)


def test_spaces_at_the_edge_of_a_span_are_trimmed(tmp_path):
    documents = ["She has {asthma }and a{ dry cough} today.", "A {fever\xa0}and{ }a {\u200brash}."]
    data = write_brat(tmp_path / "data", documents).read()
    assert marked_texts(data) == ["asthma", "dry cough", "fever", "rash"]
    assert "missed" not in " ".join(data.notes)


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("He has {hepat}itis.", "begin or end within a word"),
        ("- {fever\n- cough}", "reach beyond a paragraph"),
    ],
)
def test_a_span_that_cannot_be_found_is_counted_with_its_cause(tmp_path, marked, cause):
    data = write_brat(tmp_path / "data", [marked, marked]).read()
    assert data.notes[-1].startswith(f"dev: 1 of 1 spans {cause}")


def test_dev_is_taken_by_sentence_from_one_document(tmp_path):
    sentences = [f"She has {{fever {number}}}." for number in range(19)]
    data = write_brat(tmp_path / "data", [" ".join([*sentences, "It is {x. Yes} now."])]).read()
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 18, "dev": 2}
    assert marked_texts(data) == sorted(["x. Yes", *(f"fever {number}" for number in range(19))])
    assert "missed" not in " ".join(data.notes)
    with pytest.raises(InputError, match="only one example"):
        write_brat(tmp_path / "one", sentences[:1]).read()


@pytest.mark.parametrize("gap", [" -X- _ ", " ", "\t", " NN "])
@pytest.mark.parametrize("label", ["Adverse event", "Vitamin B", "Side effect of drug"])
def test_an_export_of_label_studio(tmp_path, gap, label):
    rows = [f"No{gap}O\nchest{gap}B-{label}\npain{n}{gap}I-{label}\n\n" for n in range(20)]
    file, task = tmp_path / "a.conll", Tagging(train=str(tmp_path / "a.conll"))
    file.write_text("-DOCSTART- -X- O\n" + "".join(rows))
    data = task.read()
    assert data.labels == [label]
    assert marked_texts(data) == sorted(f"chest pain{n}" for n in range(20))
    file.write_text("".join(rows))
    assert data.splits == task.read().splits


def test_wrapped_training_data_gives_the_same_windows(tmp_path, shared_project):
    tokenizer = find_backbone(str(shared_project().folder / "backbone")).tokenizer
    text = "She has a {big kidney} and a {small bent heart} since the spring. " * 6
    windows = []
    for name, layout in enumerate([text, " \r\n  ".join(textwrap.wrap(text, 54))]):
        task = write_brat(tmp_path / str(name), [layout, layout])
        found = task.training_examples(task.read(), tokenizer)
        windows.append([[list(part) for part in window] for window in found])
    assert windows[0] == windows[1]


def test_a_fragment_is_a_run_of_whole_words_and_whole_spans(tmp_path, shared_project):
    backbone = find_backbone(str(shared_project().folder / "backbone"))
    task = write_brat(tmp_path / "data", ["the zq {big kidney} {heart} is x. " * 200] * 2)
    data, tokenizer, rng = task.read(), backbone.tokenizer, np.random.default_rng(0)
    windows = task.training_examples(data, tokenizer)
    encoder = SimpleNamespace(tokenizer=tokenizer)
    label_of = dict(
        zip(
            (ids[0] for ids in tokenizer.pieces(["big", "kidney", "heart"])), [1, 2, 1], strict=True
        )
    )
    fragments = []
    for batch in task.epoch(0, windows, data, encoder, rng):
        assert batch.labels.tolist() == [label_of.get(id, 0) for id in batch.ids[batch.rows]]
        texts = np.split(batch.ids, batch.offsets[1:-1])
        fragments += [[label_of.get(id, 0) for id in ids[1:-1]] for ids in texts if len(ids) < 30]
    assert [1, 2] in fragments
    assert all(labels[0] != 2 for labels in fragments)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_fifty_sentences_give_a_tagger_that_reads_notes(keblm, model_type):
    """The BERT is cased. All three have fewer positions than the note has tokens."""
    save_backbone(Path("other"), model_type, vocabulary=CASED)
    rng, frames = random.Random(0), ["She has {} today.", "The {} is new.", "We saw {} and {}."]
    names = [f"{{{quality[1]} {part[1]}}}" for quality in QUALITIES[:3] for part in PARTS[:2]]
    sentences = [rng.choice(frames).format(*rng.sample(names, 2)) for _ in range(50)]
    write_brat(Path("data"), [" ".join(sentences)])
    Path("task.yaml").write_text("task: tagging\ntrain: data\n")
    _, err = keblm("finetune", "task.yaml", "--model", "other", "--out", "out")
    assert "The model is in" in err
    assert json.loads(Path("out/scores.json").read_text())["dev"]["f1"] > 0.9

    notes = {
        "She has big kidney today. " * 20: ["big kidney"] * 20,
        "She has big \r\n  kidney today.": ["big \r\n  kidney"],
        "She has big\xa0kid\xadney today.": ["big\xa0kid\xadney"],
        "She has big kid-\nney today.": ["big kid-\nney"],
        "- big kidney\n2. small heart\n•big heart": ["big kidney", "small heart", "big heart"],
        "big kidney\nsmall heart\nbig heart": ["big kidney", "small heart", "big heart"],
    }
    tagger = keblm_ray.load("out")
    assert [[span.text for span in spans] for spans in tagger.predict(notes)] == [*notes.values()]
    assert not any("\n" in span.text for span in tagger.predict(["- big\n- kidney\n\nbig"])[0])


@pytest.mark.parametrize(
    ("count", "found", "fails"),
    [
        (3, [], True),
        (3, [(0, 1, "a")], False),
        (30, [(0, 1, "a")], True),
        (30, [[0, 4, "a"]], False),
    ],
)
def test_a_few_wrong_spans_are_no_failure(count, found, fails):
    passages = [Passage.of_text("", "", "gout", [TypedSpan(0, 4, "a")])] * count
    assert bool(TASK.failure(passages, [found] * count)) == fails
