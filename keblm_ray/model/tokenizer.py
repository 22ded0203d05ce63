"""A backbone's tokenizer in a form that Ray Data's tasks use without importing transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, groupby

import numpy as np
import tokenizers

from keblm_ray.model.batch import Batch
from keblm_ray.model.word_cache import WordCache

LONG = 32_768
"""Characters. The library would tokenize all of a longer text before it cuts it."""
TOKENS_IN_A_WORD = 100
"""At most, in WordPiece. Cutting a text can change only those of its last word."""


@dataclass(frozen=True)
class Tokenizer:
    definition: str = field(repr=False)
    """The JSON of a `tokenizers.Tokenizer`."""
    size: int
    mask_id: int
    special_ids: tuple[int, ...]
    max_length: int
    """The most tokens that the backbone has positions for."""

    def __call__(self, texts: list[str], max_length: int) -> Batch:
        """Tokenize `texts`, each cut to `max_length` tokens with its special tokens."""
        max_length = min(max_length, self.max_length)
        texts = [self._start_of(text) if len(text) > LONG else text for text in texts]
        if cache := _word_cache(self.definition):
            return Batch.of_all_tokens(*cache(texts, max_length))
        ids = [each.ids for each in _backend(self.definition, max_length).encode_batch_fast(texts)]
        lengths = np.fromiter(map(len, ids), np.int32, len(ids))
        flat = np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum())
        return Batch.of_all_tokens(flat, lengths)

    def pieces(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, uncut and without special ones."""
        backend = _backend(self.definition, None)
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def spell(self, text: str) -> list[str]:
        """The tokens that the backbone reads, each as `text` spells it, or else by its name."""
        own = _backend(self.definition, self.max_length).encode(text)
        spans = zip(own.offsets, own.tokens, strict=True)
        return [text[start:end].strip() or name for (start, end), name in spans]

    def ids_once_added(self, tokens: tuple[str, ...]) -> list[int]:
        """The ids that transformers gives these special tokens, if they are added in this order."""
        return _ids_once_added(self.definition, tokens)

    def free_tokens(self, max_length: int, parts: int) -> int:
        """The tokens that are left for a text of one or two parts, beside the special ones."""
        special = sum(len(run) for run, _ in _template(self.definition, parts) if run)
        return min(max_length, self.max_length) - special

    def frame(self, texts: Sequence[Sequence[list[int]]]) -> Batch:
        """Put the special tokens around each text, which is one list of `pieces`, or a pair."""
        ids: list[int] = []
        segments, lengths = [], []
        for text in texts:
            parts, start = iter(text), len(ids)
            for special, segment in _template(self.definition, len(text)):
                run = special or next(parts)
                ids += run
                segments += [segment] * len(run)
            lengths.append(len(ids) - start)
        batch = Batch.of_all_tokens(np.array(ids), np.array(lengths))
        return replace(batch, segments=np.array(segments))

    def _start_of(self, text: str) -> str:
        """As much as gives the tokens that the backbone has positions for."""
        [tokens] = self.pieces([text[:LONG]])
        return text[:LONG] if len(tokens) > self.max_length + TOKENS_IN_A_WORD else text


def fit(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens two parts keep, if the longer one loses a token until they fit."""
    kept = min(first, max(room - second, (room + (first > second)) // 2))
    return kept, min(second, room - kept)


@lru_cache(maxsize=4)
def _ids_once_added(definition: str, tokens: tuple[str, ...]) -> list[int]:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.add_special_tokens(list(tokens))
    return [backend.token_to_id(token) for token in tokens]


@lru_cache(maxsize=8)
def _template(definition: str, parts: int) -> list[tuple[list[int] | None, int]]:
    """Runs of special tokens, with None where a part goes, and the token type of each."""
    sample = _backend(definition, None).encode(*["a"] * parts)
    tokens = zip(sample.ids, sample.special_tokens_mask, sample.type_ids, strict=True)
    return [
        ([id for id, _, _ in run] if is_special else None, segment)
        for (is_special, segment), run in groupby(tokens, key=lambda token: token[1:])
    ]


@lru_cache(maxsize=4)
def _word_cache(definition: str) -> WordCache | None:
    backend = _backend(definition, None)
    return WordCache(backend) if WordCache.is_exact_for(backend) else None


@lru_cache(maxsize=16)
def _backend(definition: str, max_length: int | None) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_padding()  # Some tokenizers are published with padding or truncation switched on.
    backend.no_truncation()
    if max_length:
        backend.enable_truncation(max_length)
    backend.encode_special_tokens = True  # "[MASK]" in a user's text is text.
    return backend
