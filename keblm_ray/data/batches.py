"""The batch of every step of a stage, and its split among the workers.

A step's examples, masks and negatives follow from the seed and the step's number. So the number of
workers does not change what is learned, and a stage's position in its data is just its step.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from keblm_ray.data.order import Order
from keblm_ray.model.batch import Batch, MicroBatch
from keblm_ray.objectives.base import Draw
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.contrastive import Contrastive
from keblm_ray.objectives.contrastive_consolidation import ContrastiveConsolidation
from keblm_ray.runs.examples import ROW_GROUP
from keblm_ray.runs.stage import Feed, Stage
from keblm_ray.sources.tables import Tables


@dataclass(frozen=True)
class Step:
    number: int
    batch: Batch
    examples: int
    teacher: int | None = None
    is_gathered: bool = False
    """Its loss is over all workers' pairs at once, and not a mean over rows."""

    def split(self, count: int) -> list[MicroBatch]:
        parts = MicroBatch(self.number, self.batch, self.examples, 1.0, self.teacher).split(count)
        if self.is_gathered:
            return [replace(part, share=part.examples / self.examples) for part in parts]
        return parts


def make_steps(stage: Stage, start: int, stop: int) -> Iterator[Step]:
    """Read, tokenize and mask steps `start` up to `stop`."""
    objective = stage.objective
    draws = {n: objective.draw_at(n, len(stage.adapters)) for n in range(start, stop)}
    own = {number: draw.batch_index for number, draw in draws.items() if draw.teacher is None}
    feeds = [_batches(stage, feed, own) for feed in stage.feeds]
    for number, draw in draws.items():
        if draw.teacher is None:
            parts = [next(feed) for feed in feeds]
            batch, is_gathered = objective.mix(*parts), isinstance(objective, Contrastive)
            yield Step(number, batch, objective.batch_size, is_gathered=is_gathered)
        elif isinstance(stage.adapters[draw.teacher].objective, Contrastive):
            yield _contrastive_replay_step(stage, number, draw)
        else:
            batch = _replay_batch(stage, stage.adapters[draw.teacher], number)
            yield Step(number, batch, len(batch.lengths), draw.teacher)


def held_out_batches(stage: Stage) -> dict[str, list[Batch]]:
    """The batches that the stage is scored on, by the name of their feed."""
    batches, tokenizer = {}, stage.backbone.tokenizer
    for feed in (feed for each in (stage, *stage.adapters) for feed in each.feeds):
        examples = feed.store.held_out()
        batches[feed.name] = feed.objective.encode_held_out(examples, _lookup(feed), tokenizer)
    return batches


def new_tokens(stage: Stage) -> dict[str, str]:
    """The tokens that its batches have and its backbone lacks, by their meaning in words."""
    tokens: dict[str, str] = {}
    for feed in stage.feeds[1:]:
        tokens |= feed.objective.new_tokens(_lookup(feed))
    return tokens


def _batches(stage: Stage, feed: Feed, indices: dict[int, int]) -> Iterator[Batch]:
    """The feed's part of some steps. `indices` has each step's `Draw.batch_index`."""
    store, size = feed.store, feed.objective.examples_per_step
    order = Order(store.counts().train, ROW_GROUP, _seed(stage, feed), feed.objective.neighbours)
    first = min(indices.values())
    examples = store.train(order.rows(first * size, (max(indices.values()) + 1) * size))
    for number, index in indices.items():
        own, rng = examples.slice((index - first) * size, size), _rng(stage, feed, number)
        yield feed.objective.encode(own, _lookup(feed), stage.backbone.tokenizer, rng)


def _contrastive_replay_step(stage: Stage, number: int, draw: Draw) -> Step:
    """An adapter's pairs, in another order than the one in which it learnt them."""
    settings = stage.objective
    assert isinstance(settings, ContrastiveConsolidation)
    assert draw.teacher is not None
    [feed], size = stage.adapters[draw.teacher].feeds, settings.replay_pairs
    count = min(settings.replay_examples, feed.store.counts().train)
    order = Order(count, ROW_GROUP, _seed(stage, stage.feeds[0]), feed.objective.neighbours)
    earlier = (number - draw.batch_index) // len(stage.adapters)
    examples = feed.store.train(order.rows(earlier * size, (earlier + 1) * size))
    rng = _rng(stage, feed, number)
    batch = feed.objective.encode(examples, _lookup(feed), stage.backbone.tokenizer, rng)
    return Step(number, batch, size, draw.teacher, is_gathered=True)


def _replay_batch(stage: Stage, adapter: Stage, number: int) -> Batch:
    settings, rng = stage.objective, _rng(stage, stage.feeds[0], number)
    assert isinstance(settings, Consolidation)
    texts = _replay_texts(adapter.feeds[0], settings.replay_examples)
    chosen = rng.integers(len(texts), size=settings.replay_batch_size or settings.batch_size)
    return stage.backbone.tokenizer([texts[i] for i in chosen], adapter.objective.max_length)


def _seed(stage: Stage, feed: Feed) -> int:
    return stage.seed << 32 | zlib.crc32(feed.name.encode())


def _rng(stage: Stage, feed: Feed, number: int) -> np.random.Generator:
    return np.random.default_rng([_seed(stage, feed), 0, 0, 1 + number])  # No seed of `Order`'s.


# Ray reuses a process for many tasks, and these two are too dear to read in each.


@lru_cache(maxsize=16)
def _lookup(feed: Feed) -> Tables:
    return feed.store.lookup()


@lru_cache(maxsize=16)
def _replay_texts(feed: Feed, examples: int) -> list[str]:
    """The stored examples are shuffled, so the first ones are a fair sample."""
    sample = feed.store.train(np.arange(min(examples, feed.store.counts().train)))
    return feed.objective.texts(sample, _lookup(feed))
