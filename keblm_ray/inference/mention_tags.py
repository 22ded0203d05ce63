"""Runs a mentions adapter over texts, and turns its tags into the probabilities of spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from operator import itemgetter

import numpy as np

from keblm_ray.linking.segmentation import Offsets, find_sentences
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.tasks.examples import Passage, words_in
from keblm_ray.tasks.tagging import sliding_windows, split_blocks

MAX_LENGTH, MAX_WORDS = 128, 12
"""The adapter reads so many tokens at once, and a span of its own has at most so many words."""


@dataclass(frozen=True)
class TaggedText:
    words: Sequence[Offsets]
    tags: np.ndarray
    """Each word has its probabilities of O, B and I, as [words, 3]."""
    stops: Sequence[int]
    """A sentence ends before each of these words."""

    def spans(self, least: float) -> Iterator[tuple[Offsets, float]]:
        """Yields each run of words that is exactly a mention with more than that probability."""
        _, begins, goes_on = self.tags.T.tolist()
        for first in np.flatnonzero(self.tags[:, 1] > least).tolist():
            so_far, last = begins[first], self.stops[bisect_right(self.stops, first)]
            for stop in range(first + 1, min(first + MAX_WORDS, last) + 1):
                further = goes_on[stop] if stop < last else 0
                if (probability := so_far * (1 - further)) > least:
                    yield (self.words[first][0], self.words[stop - 1][1]), probability
                if (so_far := so_far * further) <= least:
                    break

    def within_mention(self, place: Offsets) -> float:
        """Returns the probability that the likeliest of these words is part of a mention."""
        first, stop = words_in(place, self.words)
        return 1 - float(self.tags[first:stop, 0].min(initial=1))


def tag_texts(texts: Sequence[str], encoder: Encoder) -> list[TaggedText]:
    """Reads each sentence by itself, as training did."""
    tokenizer = encoder.tokenizer
    by_text = [list(_sentences(text, tokenizer)) for text in texts]
    windows = [
        window
        for sentence in chain(*by_text)
        for window in sliding_windows(sentence, [0] * len(sentence.words), tokenizer, MAX_LENGTH)
    ]
    tags, tagged = np.zeros((0, 3), np.float32), []
    if windows:
        tags = encoder.logits(tokenizer.frame_windows(windows)).softmax(1).cpu().numpy()
    for sentences in by_text:
        words = [word for sentence in sentences for word in sentence.words]
        stops = np.cumsum([len(sentence.words) for sentence in sentences]).tolist()
        tagged.append(TaggedText(words, tags[: len(words)], stops))
        tags = tags[len(words) :]
    return tagged


def _sentences(text: str, tokenizer: Tokenizer) -> Iterator[Passage]:
    starts = [start for start, _ in find_sentences(text)]
    for block in split_blocks(Passage.of_text("", "", text, []), tokenizer):
        words = block.words
        inside = starts[bisect_left(starts, words[0][0]) : bisect_left(starts, words[-1][1])]
        cuts = {0, len(words), *(bisect_left(words, at, key=itemgetter(0)) for at in inside)}
        yield from (
            replace(block, words=words[first:stop]) for first, stop in pairwise(sorted(cuts))
        )
