"""Makes the batch of every step of a stage, and splits it among the workers.

A step's examples, masks and negatives follow from the seed and the step's number. So the number of
workers does not change what is learned, and a stage's position in its data is just its step.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

import numpy as np

from keblm_ray.model.batch import Batch, Integers, MicroBatch, offsets_of
from keblm_ray.objectives.base import Draw
from keblm_ray.runs.examples import ROW_GROUP
from keblm_ray.runs.stage import Stage, StageDataset
from keblm_ray.sources.tables import Tables


@dataclass(frozen=True)
class Order:
    """Gives the order in which a stage meets its examples, epoch after epoch without a gap.

    An epoch shuffles the row groups, and the rows within each. So any stretch of the order can be
    computed alone, and touches few row groups.
    """

    examples: int
    row_group: int
    seed: int
    neighbours: int = 1
    """Rows stay together in runs of this many."""

    def rows(self, start: int, stop: int) -> Integers:
        """Returns the rows of the examples at places `start` up to `stop`."""
        epochs = range(start // self.examples, (stop - 1) // self.examples + 1)
        stretches = [rows for epoch in epochs for rows in self._stretches(epoch, start, stop)]
        return np.concatenate(stretches)

    def _stretches(self, epoch: int, start: int, stop: int) -> Iterator[Integers]:
        rng = np.random.default_rng([self.seed, epoch])
        firsts = rng.permutation(np.arange(0, self.examples, self.row_group))
        sizes = np.minimum(self.row_group, self.examples - firsts)
        places = epoch * self.examples + offsets_of(sizes)
        for group in np.flatnonzero((places[1:] > start) & (places[:-1] < stop)):
            rng = np.random.default_rng([self.seed, epoch, 1 + int(group)])
            runs = rng.permutation(-(-sizes[group] // self.neighbours))
            places_there = (runs[:, None] * self.neighbours + np.arange(self.neighbours)).ravel()
            rows = firsts[group] + places_there[places_there < sizes[group]]
            yield rows[max(0, start - places[group]) : stop - places[group]]


@dataclass(frozen=True)
class Step:
    """Holds a step's whole batch, before it is split among the workers."""

    number: int
    batch: Batch
    examples: int
    teacher: int | None = None
    """The step replays the adapter at this index, if any."""
    in_batch_negatives: bool = False
    """If true, the loss is over all workers' examples at once, and not a mean over rows."""

    def split(self, count: int) -> list[MicroBatch]:
        parts = MicroBatch(self.number, self.batch, self.examples, 1.0, self.teacher).split(count)
        if self.in_batch_negatives:
            return [replace(part, share=part.examples / self.examples) for part in parts]
        return parts


def make_steps(stage: Stage, start: int, stop: int) -> Iterator[Step]:
    """Reads, tokenizes and masks steps `start` up to `stop`."""
    objective = stage.objective
    draws = {n: objective.draw_at(n, len(stage.adapters)) for n in range(start, stop)}
    indices = {number: draw.batch_index for number, draw in draws.items() if draw.teacher is None}
    datasets = [_batches(stage, dataset, indices) for dataset in stage.datasets]
    for number, draw in draws.items():
        if draw.teacher is None:
            batch = objective.mix(*[next(dataset) for dataset in datasets])
            yield Step(number, batch, objective.batch_size, None, objective.loss.in_batch_negatives)
        else:
            yield _replay_step(stage, number, draw)


def held_out_batches(stage: Stage) -> dict[str, list[Batch]]:
    """Returns the batches that the stage is scored on, by the name of their dataset."""
    batches, tokenizer = {}, stage.backbone.tokenizer
    for dataset in chain(stage.datasets, *(adapter.datasets for adapter in stage.adapters)):
        examples, lookup = dataset.store.held_out(), _lookup(dataset)
        batches[dataset.name] = dataset.objective.encode_held_out(examples, lookup, tokenizer)
    return batches


def new_tokens(stage: Stage) -> dict[str, str]:
    """Returns the tokens that its batches have and its backbone lacks, by their words."""
    tokens: dict[str, str] = {}
    for dataset in stage.datasets[1:]:
        tokens |= dataset.objective.new_tokens(_lookup(dataset))
    return tokens


def _batches(stage: Stage, dataset: StageDataset, indices: dict[int, int]) -> Iterator[Batch]:
    """Yields the dataset's part of some steps. `indices` has each step's `Draw.batch_index`."""
    store, objective, size = dataset.store, dataset.objective, dataset.objective.examples_per_step
    order = Order(store.counts().train, ROW_GROUP, _seed(stage, dataset), objective.neighbours)
    first = min(indices.values())
    examples = store.train(order.rows(first * size, (max(indices.values()) + 1) * size))
    for number, index in indices.items():
        rows, rng = examples.slice((index - first) * size, size), _rng(stage, dataset, number)
        yield objective.encode(rows, _lookup(dataset), stage.backbone.tokenizer, rng)


def _replay_step(stage: Stage, number: int, draw: Draw) -> Step:
    """Draws an adapter's plain texts for distillation, or else its batches in a new order."""
    assert draw.teacher is not None
    dataset, tokenizer = stage.adapters[draw.teacher].datasets[0], stage.backbone.tokenizer
    adapter, replay = dataset.objective, stage.objective.replay_of(dataset.objective)
    size, count = replay.batch_size, min(replay.examples, dataset.store.counts().train)
    if replay.distillation:
        texts = _replay_texts(dataset, count)
        chosen = _rng(stage, stage.datasets[0], number).integers(len(texts), size=size)
        batch = tokenizer([texts[index] for index in chosen], adapter.max_length)
        return Step(number, batch, size, draw.teacher)
    order = Order(count, ROW_GROUP, _seed(stage, stage.datasets[0]), adapter.neighbours)
    times_replayed = (number - draw.batch_index) // len(stage.adapters)
    examples = dataset.store.train(order.rows(times_replayed * size, (times_replayed + 1) * size))
    batch = adapter.encode(examples, _lookup(dataset), tokenizer, _rng(stage, dataset, number))
    return Step(number, batch, size, draw.teacher, adapter.loss.in_batch_negatives)


def _seed(stage: Stage, dataset: StageDataset) -> int:
    return stage.seed << 32 | zlib.crc32(dataset.name.encode())


def _rng(stage: Stage, dataset: StageDataset, number: int) -> np.random.Generator:
    return np.random.default_rng([_seed(stage, dataset), 0, 0, 1 + number])  # No seed of `Order`'s.


# Ray reuses a process for many tasks, and these two are too dear to read in each.


@lru_cache(maxsize=16)
def _lookup(dataset: StageDataset) -> Tables:
    return dataset.store.lookup()


@lru_cache(maxsize=16)
def _replay_texts(dataset: StageDataset, examples: int) -> list[str]:
    # The stored examples are shuffled, so the first ones are a fair sample.
    return dataset.objective.texts(dataset.store.train(np.arange(examples)), _lookup(dataset))
