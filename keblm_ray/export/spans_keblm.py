"""Finds a tagger's spans in a text of any length, as keblm-ray does, with any runtime.

It needs only numpy and regex. In an export, the code of the import below takes that line's place.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from typing import Any

import numpy as np

from keblm_ray.linking.segmentation import find_hyphenated, find_words, unwrap, words_by_block

Run = Callable[[dict[str, np.ndarray]], np.ndarray]
"""It takes the tokenizer's inputs, each [1, tokens], and returns logits [1, tokens, tags]."""


def find_spans(text: str, tokenizer: Any, config: dict[str, Any], run: Run) -> list[dict[str, Any]]:
    """Returns the spans, with offsets into `text`. `config` is the content of `config.json`."""

    def pieces(words: list[str]) -> list[list[int]]:
        return tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]

    settings, spans = config["tagging"], list[dict[str, Any]]()
    names = {int(row): name for row, name in config["id2label"].items()}
    for words in _words_by_block(text, pieces):
        spelt = [f" {unwrap(text[start:end], pieces)}" for start, end in words]
        *tokens, unknown = pieces([*spelt, "?"])
        logits = _word_logits([word or unknown for word in tokens], tokenizer, settings, run)
        tags = [(names[int(row.argmax())], 1 / np.exp(row - row.max()).sum()) for row in logits]
        for kind, first, stop in _decode([name for name, _ in tags], settings["span_correction"]):
            start, end = words[first][0], words[stop - 1][1]
            score = float(np.mean([probability for _, probability in tags[first:stop]]))
            span = {"entity_group": kind, "score": score, "word": text[start:end]}
            spans.append(span | {"start": start, "end": end})
    return spans


def _words_by_block(text: str, pieces: Any) -> Iterator[list[tuple[int, int]]]:
    """Yields the words of each paragraph, heading and list item, since no span crosses those."""
    words: list[tuple[int, int]] = []
    for start, end in sorted([*find_hyphenated(text, pieces), *find_words(text)]):
        if words and start < words[-1][1]:  # It is a part of a word that two lines share.
            words[-1] = words[-1][0], max(end, words[-1][1])
        else:
            words.append((start, end))
    for first, stop in words_by_block(text, words):
        yield words[first:stop]


def _word_logits(
    words: list[list[int]], tokenizer: Any, settings: dict[str, Any], run: Run
) -> Iterator[np.ndarray]:
    """Yields the logits at each word's first token, from windows that overlap by a margin."""
    ids, firsts = list(chain.from_iterable(words)), [0, *accumulate(map(len, words[:-1]))]
    opening, closing = tokenizer("")["input_ids"]
    room, margin, done = settings["window"], settings["margin"], 0
    while done < len(words):
        start = max(0, firsts[done] - margin)
        end = start + room
        stop = bisect_left(firsts, end - margin)
        window = np.array([[opening, *ids[start:end], closing]], np.int64)
        inputs = {"input_ids": window, "attention_mask": np.ones_like(window)}
        if settings["has_token_types"]:
            inputs["token_type_ids"] = np.zeros_like(window)
        yield from run(inputs)[0, [1 + first - start for first in firsts[done:stop]]]
        done = stop


def _decode(tags: list[str], corrects: bool) -> list[tuple[str, int, int]]:
    """Returns each span's type and range of words. With `corrects`, a stray I begins a span."""
    spans: list[tuple[str, int, int]] = []
    for place, tag in enumerate(tags):
        prefix, _, kind = tag.partition("-")
        if prefix == "I" and spans and (spans[-1][0], spans[-1][2]) == (kind, place):
            spans[-1] = kind, spans[-1][1], place + 1
        elif prefix == "B" or (prefix == "I" and corrects):
            spans.append((kind, place, place + 1))
    return spans
