"""Makes batches of random tokens, with the lengths of real examples."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from benchmarks.backbones import SPECIAL
from keblm_ray.model.batch import Batch, Integers
from keblm_ray.model.tokenizer import Tokenizer
from keblm_ray.objectives.joint import Kind
from keblm_ray.objectives.mentions import Tags
from keblm_ray.objectives.texts import mask_tokens

BATCH_SIZES = {
    "cpu": {
        "consolidate": 8,
        "descriptions": 32,
        "synonyms": 64,
        "relations": 8,
        "mentions": 48,
        "joint": 14,
    },
    "cuda": {
        "consolidate": 64,
        "descriptions": 512,
        "synonyms": 1024,
        "relations": 128,
        "mentions": 1024,
        "joint": 224,
    },
}
WORD_STARTS = 0.73
"""In the examples for mentions, this share of the inner tokens begins a word."""
POOL = 50
"""This many batches are sorted together, as by `group_by_length` in transformers.

Fewer would give the baseline more padding.
"""


@dataclass(frozen=True)
class Workload:
    """Holds random batches from one pool of examples, and as many that are grouped by length."""

    drawn: list[Batch]
    grouped: list[Batch]
    """These come from evenly spaced places in the pool, after it is sorted by length."""

    @classmethod
    def of(
        cls,
        lengths: Integers,
        batch_size: int,
        steps: int,
        tokenizer: Tokenizer,
        masked: bool,
        tagged: bool = False,
    ) -> "Workload":
        """Draws batches from `lengths`, which is [examples, texts in an example].

        The loss reads masked tokens if `masked` is set, each word's first token if `tagged` is,
        and otherwise each text's first token.
        """
        rng = np.random.default_rng(0)

        def batch(examples: Integers) -> Batch:
            ids = rng.integers(len(SPECIAL), tokenizer.size, examples.sum())
            texts = Batch.of_all_tokens(ids, examples.ravel())
            if masked:
                return mask_tokens(texts, 0.15, tokenizer, rng)
            if tagged:
                return _with_tags(texts, rng)
            # A pair's label is its concept, and a triple's says that it is usable.
            count, per_example = examples.shape
            labels = np.arange(count) if per_example == 2 else np.ones(count, int)
            return texts.first_tokens(labels.repeat(per_example))

        count = max(steps, POOL)
        pool = rng.choice(lengths, batch_size * count)
        ways = pool, pool[np.argsort(pool.max(axis=1), kind="stable")]
        places = (2 * np.arange(steps) + 1) * count // (2 * steps)
        return cls(*([batch(np.split(way, count)[at]) for at in places] for way in ways))

    def __add__(self, other: "Workload") -> "Workload":
        return Workload(self.drawn + other.drawn, self.grouped + other.grouped)


def _with_tags(texts: Batch, rng: np.random.Generator) -> Batch:
    places, last = texts.positions, np.repeat(texts.lengths - 1, texts.lengths)
    may_start = (places > 1) & (places < last) & (rng.random(len(places)) < WORD_STARTS)
    rows = np.flatnonzero((places == 1) | may_start)
    return replace(texts, rows=rows, labels=rng.choice(list(Tags), len(rows)))


def text_and_triples(batch: Batch) -> list[Batch]:
    """Splits a joint batch into its text and its triples. Any other batch stays whole."""
    if batch.kinds is None:
        return [batch]
    texts = batch.split(np.arange(len(batch.lengths) + 1))
    is_triple = batch.kinds[batch.kinds != Kind.WORDS] == Kind.TRIPLES
    return [Batch.join(list(compress(texts, side))) for side in (~is_triple, is_triple)]


def tokens(*batches: Batch) -> int:
    return sum(len(batch.ids) for batch in batches)


def slots(*batches: Batch) -> int:
    """Counts the tokens that the batches would have with padding."""
    return sum(len(batch.lengths) * int(batch.lengths.max()) for batch in batches)
