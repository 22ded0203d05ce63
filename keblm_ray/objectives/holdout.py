"""Which examples are held out. A hash decides, so file order and cluster size cannot."""

from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from keblm_ray.config.settings import Settings
from keblm_ray.store import hashes
from keblm_ray.store.hashing import HASHES


class Holdout(Settings):
    share: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The share that is held out. Give all adapters the same `share` and `seed`."""
    limit: PositiveInt = 1000
    """The share is lowered until it gives about this many concepts, triples or documents."""
    seed: int = 0
    """Another value gives another split: tune on one, and report on another."""

    def choose(
        self, keys: pa.ChunkedArray, among: int, at_least_one: bool = False
    ) -> NDArray[np.bool_]:
        """For each of `keys`, whether it is held out of `among` such things in all.

        What is held out of many is also held out of fewer. No key depends on another, so any task
        can decide for its own.
        """
        draws = hashes(keys, salt=f"{self.seed}:") / HASHES
        held = draws < min(self.share, self.limit / max(among, 1))
        return held | (draws == draws.min(initial=1)) if at_least_one else held

    def may_choose(self, keys: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Whether a stage with this share and seed could hold each out, whatever its sources."""
        return self.choose(keys, among=1)
