import random

import pytest
from seqeval.metrics import f1_score
from seqeval.scheme import IOB2

from keblm_ray.model.loader import find_backbone
from keblm_ray.tasks.base import TaskData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import Passage, Tag, TypedSpan, spans_to_tags, tags_to_spans
from keblm_ray.tasks.tagging import Tagging, sliding_windows
from tests.ontology import WORDS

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


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_each_word_is_read_once_at_its_first_token(shared_project, model_type):
    tokenizer = find_backbone(str(shared_project(model_type).folder / "backbone")).tokenizer
    rng = random.Random(0)
    for _ in range(100):
        words = rng.choices([*WORDS, "zq" * 30, "\u200b", "心", "\n", "-"], k=rng.randint(0, 90))
        passage, limit = Passage.of_text("", "", " ".join([*words, "."]), []), rng.randint(3, 60)
        labels = list(range(len(passage.words)))
        batch = TASK.batch(list(sliding_windows(passage, labels, tokenizer, limit)), tokenizer)

        assert batch.labels.tolist() == labels
        assert batch.lengths.max() <= min(limit, tokenizer.max_length)
        assert batch.rows_per_text.min() > 0
        alone = tokenizer.pieces([f" {passage.text[a:b]}" for a, b in passage.words])
        assert all(
            not ids or ids[0] == id for ids, id in zip(alone, batch.ids[batch.rows], strict=True)
        )
