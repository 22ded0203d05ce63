"""The batch of every step of a stage, and each worker's part of it.

A step's examples, masks and negatives follow from the seed and the step's number. So the number of
workers does not change what is learned, and a stage's position in its data is just its step.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from keblm_ray.data.examples import ROW_GROUP, ExampleStore
from keblm_ray.data.order import Order
from keblm_ray.model.batch import Batch, Part
from keblm_ray.objectives.consolidation import Consolidation
from keblm_ray.objectives.joint import Joint
from keblm_ray.objectives.relation_tokens import relation_tokens
from keblm_ray.sources.tables import Tables
from keblm_ray.stage import Stage


@dataclass(frozen=True)
class Step:
    number: int
    batch: Batch
    examples: int
    teacher: int | None = None

    def split(self, parts: int) -> list[Part]:
        """Whole examples, as evenly as they go."""
        bounds = np.arange(parts + 1) * self.examples // parts
        batches = self.batch.split(bounds * (len(self.batch.lengths) // self.examples))
        return [
            Part(
                self.number, batch, int(size), len(batch.rows) / len(self.batch.rows), self.teacher
            )
            for batch, size in zip(batches, np.diff(bounds), strict=True)
        ]


def make_steps(stage: Stage, start: int, stop: int) -> Iterator[Step]:
    """Read, tokenize and mask steps `start` up to `stop`."""
    for steps in zip(*(_own_steps(feed, start, stop) for feed in stage.feeds), strict=True):
        if isinstance(stage.objective, Joint):
            batch = stage.objective.mix(*(step.batch for step in steps))
            yield Step(steps[0].number, batch, len(batch.lengths))
        else:
            yield steps[0]


def held_out_batches(stage: Stage) -> dict[str, list[Batch]]:
    """The batches that the stage is scored on, by the name of the stage that they belong to."""
    return {
        each.name: each.objective.encode_held_out(
            ExampleStore(each.examples).held_out(), _lookup(each), stage.backbone.tokenizer
        )
        for each in (*stage.feeds, *stage.adapters)
    }


def new_tokens(stage: Stage) -> dict[str, str]:
    """The tokens that its batches have and its backbone lacks, by their relations."""
    return relation_tokens(_lookup(stage.knowledge)) if stage.knowledge else {}


def _own_steps(stage: Stage, start: int, stop: int) -> Iterator[Step]:
    objective, size = stage.objective, stage.objective.examples_per_step
    teachers = {number: _teacher(stage, number) for number in range(start, stop)}
    batches = sum(teacher is None for teacher in teachers.values())
    first = start - (objective.replays_before(start) if isinstance(objective, Consolidation) else 0)

    store = ExampleStore(stage.examples)
    order = Order(store.counts().train, ROW_GROUP, _seed(stage))
    examples = store.train(order.rows(first * size, (first + max(batches, 1)) * size))
    for number, teacher in teachers.items():
        rng = np.random.default_rng([_seed(stage), 0, 0, 1 + number])  # No seed of `Order`'s.
        if teacher is None:
            own, examples = examples.slice(0, size), examples.slice(size)
            batch = objective.encode(own, _lookup(stage), stage.backbone.tokenizer, rng)
            yield Step(number, batch, size)
        else:
            batch = _replay_batch(stage, stage.adapters[teacher], rng)
            yield Step(number, batch, len(batch.lengths), teacher)


def _teacher(stage: Stage, number: int) -> int | None:
    if isinstance(stage.objective, Consolidation):
        return stage.objective.teacher_at(number, len(stage.adapters))
    return None


def _replay_batch(stage: Stage, adapter: Stage, rng: np.random.Generator) -> Batch:
    settings = stage.objective
    assert isinstance(settings, Consolidation)
    texts = _replay_texts(adapter, settings.replay_examples)
    chosen = rng.integers(len(texts), size=settings.replay_batch_size or settings.batch_size)
    return stage.backbone.tokenizer([texts[i] for i in chosen], adapter.objective.max_length)


def _seed(stage: Stage) -> int:
    return stage.seed << 32 | zlib.crc32(stage.name.encode())


# Ray reuses a process for many tasks, and these two are too dear to read in each.


@lru_cache(maxsize=16)
def _lookup(stage: Stage) -> Tables:
    return ExampleStore(stage.examples).lookup()


@lru_cache(maxsize=16)
def _replay_texts(adapter: Stage, examples: int) -> list[str]:
    """The stored examples are shuffled, so the first ones are a fair sample."""
    store = ExampleStore(adapter.examples)
    sample = store.train(np.arange(min(examples, store.counts().train)))
    return adapter.objective.texts(sample, _lookup(adapter))
