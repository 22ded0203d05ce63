"""What was read, what was left out, and what of that a user should look at."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa


@dataclass
class Tally:
    records: int = 0
    """The files' own units: rows, stanzas or citations."""
    dropped: Counter[str] = field(default_factory=Counter)
    """How many entries, by reason."""
    skipped: list[str] = field(default_factory=list)
    """What is wrong with each file that `skip_bad_files` left out."""
    suspicious: Counter[str] = field(default_factory=Counter)
    """Those of `dropped` that a sound file, read with the right keys, would not have."""
    doubts: Counter[str] = field(default_factory=Counter)
    """Entries that were kept, though they may be misread."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: own + vars(other)[name] for name, own in vars(self).items()})

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] += count

    def suspect(self, reason: str, count: int = 1) -> None:
        """Drop, for a reason that is suspicious."""
        if count:
            self.dropped[reason] += count
            self.suspicious[reason] += count

    def doubt(self, reason: str, count: int = 1) -> None:
        if count:
            self.doubts[reason] += count

    def keep(
        self, table: pa.Table, mask: pa.Array | np.ndarray, otherwise: str, suspicious: bool = False
    ) -> pa.Table:
        kept = table.filter(mask)
        (self.suspect if suspicious else self.drop)(otherwise, len(table) - len(kept))
        return kept

    def expected(self) -> Iterator[str]:
        """A sentence for each reason."""
        for reason, count in sorted((self.dropped - self.suspicious).items()):
            yield f"Dropped {count:,}: {reason}."

    def warnings(self) -> Iterator[str]:
        for reason, count in sorted(self.suspicious.items()):
            yield f"Dropped {count:,}, which is suspicious: {reason}."
        for reason, count in sorted(self.doubts.items()):
            yield f"Check {count:,}: {reason}."
