"""The order in which a stage meets its examples: a function of the seed and nothing else."""

from dataclasses import dataclass

import numpy as np

from keblm_ray.model.batch import Integers, offsets_of


@dataclass(frozen=True)
class Order:
    """Epoch after epoch without a gap. Each shuffles the row groups, and the rows within each.

    Any stretch of it can be computed alone, and touches few row groups.
    """

    examples: int
    row_group: int
    seed: int
    neighbours: int = 1
    """Rows stay together in runs of this many."""

    def rows(self, start: int, stop: int) -> Integers:
        """The examples at places `start` up to `stop`."""
        epochs = range(start // self.examples, (stop - 1) // self.examples + 1)
        return np.concatenate([rows for epoch in epochs for rows in self._in(epoch, start, stop)])

    def _in(self, epoch: int, start: int, stop: int) -> list[Integers]:
        rng = np.random.default_rng([self.seed, epoch])
        firsts = rng.permutation(np.arange(0, self.examples, self.row_group))
        sizes = np.minimum(self.row_group, self.examples - firsts)
        places = epoch * self.examples + offsets_of(sizes)
        stretches = []
        for group in np.flatnonzero((places[1:] > start) & (places[:-1] < stop)):
            rng = np.random.default_rng([self.seed, epoch, 1 + int(group)])
            runs = rng.permutation(-(-sizes[group] // self.neighbours))
            places_there = (runs[:, None] * self.neighbours + np.arange(self.neighbours)).ravel()
            rows = firsts[group] + places_there[places_there < sizes[group]]
            stretches.append(rows[max(0, start - places[group]) : stop - places[group]])
        return stretches
