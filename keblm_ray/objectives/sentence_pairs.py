"""From documents to passages, once, and from passages to BERT's pairs, afresh at each visit."""

import re
import textwrap
from collections.abc import Sequence
from itertools import accumulate, chain, islice
from typing import Literal

import numpy as np
import sentencex

from keblm_ray.model.batch import Batch, Integers
from keblm_ray.model.tokenizer import Tokenizer, fit

PairTask = Literal["next", "order"]
"""What the second part of a false pair is: from another document, or the true first part."""
TRUE, FALSE = 0, 1
"""The classes of BERT's published head, and of ALBERT's."""

DONORS = 8
"""Passages among whose endings a false second part is chosen."""

Sentences = list[list[int]]


def passages_of(document: str, size: int) -> list[str]:
    """All its words, in runs of about `size` characters at most, with a sentence on each line.

    A note may list results for pages without a full stop, so a long sentence is wrapped. A last
    word alone makes no pair, and joins the passage before it.
    """
    # sentencex 1.0.32 panics on a space outside ASCII between a capital and a full stop.
    segments = sentencex.segment("en", re.sub(r"[^\S\n ]", " ", document))
    sentences = filter(None, (" ".join(each.split()) for each in segments))
    passages: list[str] = []
    for line in chain.from_iterable(_wrapped(each, (size - 1) // 2) for each in sentences):
        if passages and len(passages[-1]) + len(line) < size:
            passages[-1] += f"\n{line}"
        else:
            passages.append(line)
    if passages and len(passages[-1].split()) == 1:  # Any other passage has two lines or more.
        word = passages.pop()
        passages[-1:] = [f"{last}\n{word}" for last in passages[-1:]]
    return passages


def make_pairs(
    passages: Sequence[str],
    documents: Integers,
    task: PairTask,
    tokenizer: Tokenizer,
    max_length: int,
    rng: np.random.Generator,
) -> tuple[Batch, Integers]:
    """A pair for each passage, and its class. Half are false."""
    tokenized = _tokenized(passages, tokenizer)
    pairs, labels = [], rng.integers(2, size=len(passages))
    for place, sentences in enumerate(tokenized):
        cut = rng.integers(1, len(sentences))
        first, second = _joined(sentences[:cut]), _joined(sentences[cut:])
        if labels[place] == FALSE:
            if task == "order":
                first, second = second, first
            elif len(others := np.flatnonzero(documents != documents[place])):
                donors = [tokenized[each] for each in rng.permutation(others)[:DONORS]]
                second = _nearest_ending(donors, len(second))
            else:
                labels[place] = TRUE
        # What is cut is far from where the two parts meet.
        kept = fit(len(first), len(second), tokenizer.free_tokens(max_length, parts=2))
        pairs.append((first[len(first) - kept[0] :], second[: kept[1]]))
    return tokenizer.frame(pairs), labels


def _wrapped(sentence: str, width: int) -> list[str]:
    if len(sentence) <= width:  # textwrap is slow, even when it has nothing to do.
        return [sentence]
    return textwrap.wrap(sentence, width, break_on_hyphens=False)


def _tokenized(passages: Sequence[str], tokenizer: Tokenizer) -> list[Sentences]:
    """A passage of one sentence is cut between any two words."""
    lines = [passage.split("\n" if "\n" in passage else " ") for passage in passages]
    pieces = iter(tokenizer.pieces(list(chain.from_iterable(lines))))
    return [list(islice(pieces, len(own))) for own in lines]


def _nearest_ending(passages: list[Sentences], tokens: int) -> list[int]:
    """The last sentences that come nearest to `tokens`, so that length says little of the class."""
    misses = (
        (abs(length - tokens), place, count)
        for place, sentences in enumerate(passages)
        for count, length in enumerate(accumulate(map(len, sentences[:0:-1])), start=1)
    )
    _, place, count = min(misses)
    return _joined(passages[place][-count:])


def _joined(sentences: Sentences) -> list[int]:
    return list(chain.from_iterable(sentences))
