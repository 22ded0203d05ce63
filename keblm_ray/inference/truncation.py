"""Tells which of a model's inputs were longer than it reads, and so were cut."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count

from keblm_ray.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ROWS_NAMED = 10


@dataclass
class Truncation:
    """Describes what a model's latest call cut."""

    rows: list[int] = field(default_factory=list)
    """Holds the positions of the inputs that were cut, counting from 0."""
    warns: bool = True
    """A caller that reports the rows itself sets this to false."""

    def note(self, is_cut: Iterable[bool], max_tokens: int) -> None:
        self.rows = list(compress(count(), is_cut))
        if self.rows and self.warns:
            named = ", ".join(map(str, self.rows[:ROWS_NAMED]))
            more = ", and others in `model.truncation.rows`" if self.rows[ROWS_NAMED:] else ""
            log.warning(
                f"{len(self.rows):,} of the inputs had over {max_tokens:,} tokens, and only their "
                f"starts were read. Counting from 0, those are {named}{more}."
            )


def cut_pairs(
    pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer, max_length: int
) -> list[bool]:
    room = tokenizer.free_tokens(max_length, parts=2)
    firsts, seconds = (tokenizer.pieces([pair[side] for pair in pairs]) for side in (0, 1))
    return [len(first) + len(second) > room for first, second in zip(firsts, seconds, strict=True)]
