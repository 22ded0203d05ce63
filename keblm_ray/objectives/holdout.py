"""Which examples are held out. A hash decides, so file order and cluster size cannot."""

from hashlib import blake2b
from typing import Annotated

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from keblm_ray.settings import Settings


class Holdout(Settings):
    share: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    limit: PositiveInt = 1000
    """The most concepts, pairs of concepts or documents to hold out."""
    seed: int = 0
    """Another value gives another split: tune on one, and report on another."""

    def choose(self, keys: pa.Array, among: pa.Array | None = None) -> NDArray[np.bool_]:
        """For each of `keys`, whether it is held out. At least one is.

        `limit` counts the keys in `among`. Objectives that pass the same concepts there hold out
        the same ones, whichever of them they have examples for.
        """
        own = self._draws(keys)
        pool = np.unique(own if among is None else self._draws(among))
        chosen = pool[pool < self.share][: self.limit]
        return own <= max(chosen.max(initial=0), own.min(initial=1))

    def _draws(self, keys: pa.Array) -> NDArray[np.float64]:
        return hashes(keys, salt=f"{self.seed}:") / 2.0**63


def hashes(texts: pa.Array, salt: str = "") -> NDArray[np.int64]:
    """A 63-bit hash of each text that is the same everywhere, unlike Python's."""
    digests = (blake2b((salt + text).encode(), digest_size=8) for text in texts.to_pylist())
    unsigned = np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")
    return (unsigned >> 1).astype(np.int64)
