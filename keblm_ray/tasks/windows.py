"""A passage of any length as windows that the backbone can read, with each word in exactly one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from keblm_ray.model.batch import Batch, Integers, offsets_of
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.tasks.examples import Passage

MARGIN = 1 / 8
"""The share of a window, at each inner edge, that is only context for its own words."""


@dataclass(frozen=True)
class Window:
    ids: list[int]
    firsts: Integers
    """Where the first token of each of its own words is, in `ids`."""
    labels: Integers


def windows_of(
    passage: Passage, labels: Sequence[int], tokenizer: Tokenizer, max_length: int
) -> Iterator[Window]:
    """No window crosses a line break: a clinical note has a sentence on each line."""
    # The space makes each a word's start for RoBERTa. BERT drops some characters whole.
    *pieces, unknown = tokenizer.pieces([*(f" {passage.text[a:b]}" for a, b in passage.words), "?"])
    gaps = (passage.text[end:start] for (_, end), (start, _) in pairwise(passage.words))
    breaks = [place for place, gap in enumerate(gaps, start=1) if "\n" in gap]
    room = tokenizer.free_tokens(max_length, parts=1)
    for first, stop in pairwise([0, *breaks, len(pieces)]):
        line = [each or unknown for each in pieces[first:stop]]
        yield from _slide(line, np.array(labels[first:stop], np.int64), room)


def batch_of(windows: Sequence[Window], tokenizer: Tokenizer) -> Batch:
    batch = tokenizer.frame([[window.ids] for window in windows])
    # Every encoder here has one special token in front.
    rows = [start + 1 + each.firsts for start, each in zip(batch.offsets, windows, strict=False)]
    labels = [window.labels for window in windows]
    return replace(batch, rows=np.concatenate(rows), labels=np.concatenate(labels))


def _slide(words: list[list[int]], labels: Integers, room: int) -> Iterator[Window]:
    ids = list(chain.from_iterable(words))
    firsts = offsets_of(np.array([len(word) for word in words], np.int64))[:-1]
    margin, done = int(room * MARGIN), 0
    while done < len(words):
        start = max(0, min(firsts[done] - margin, len(ids) - room))
        end = start + room
        stop = len(words) if end >= len(ids) else int(np.searchsorted(firsts, end - margin))
        yield Window(ids[start:end], firsts[done:stop] - start, labels[done:stop])
        done = stop
