"""A backbone's tokenizer in a form that Ray Data's tasks use without importing transformers."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

import numpy as np
import tokenizers

from keblm_ray.model.batch import Batch
from keblm_ray.model.word_cache import WordCache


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
        if cache := _word_cache(self.definition):
            return Batch.of_all_tokens(*cache(texts, max_length))
        ids = [each.ids for each in _backend(self.definition, max_length).encode_batch_fast(texts)]
        lengths = np.fromiter(map(len, ids), np.int32, len(ids))
        flat = np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum())
        return Batch.of_all_tokens(flat, lengths)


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
