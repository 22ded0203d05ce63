"""BERT's tokenization, with each distinct word put through the library only once.

No step of it looks across a space, so a text's tokens are those of its words, end to end.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from keblm_ray.model.batch import Integers, offsets_of, places_in

MAX_WORDS = 400_000
"""About 60 MB. A cache that is full starts again."""


class WordCache:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """`backend` neither pads nor truncates."""
        self.backend = backend
        self.first, self.last = backend.encode("").ids
        self._known: dict[str, bytes] = {}

    @staticmethod
    def is_exact_for(backend: tokenizers.Tokenizer) -> bool:
        added = backend.get_added_tokens_decoder().values()
        return (
            isinstance(backend.model, models.WordPiece)
            and isinstance(backend.normalizer, normalizers.BertNormalizer | None)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and all(token.special or token.content.isalnum() for token in added)
            and backend.encode("a").special_tokens_mask == [1, 0, 1]
        )

    def __call__(self, texts: list[str], max_length: int) -> tuple[Integers, Integers]:
        """All texts' ids, end to end, and how many each has."""
        split = pc.split_pattern(pa.array(texts, pa.string()), " ")
        words = split.values.dictionary_encode()
        pieces = self._pieces(words.dictionary.to_pylist()).take(words.indices)
        bounds = pieces.offsets.to_numpy()[split.offsets.to_numpy()]
        lengths = np.minimum(np.diff(bounds) + 2, max_length)

        # Where each token is in `pieces`. The special tokens then overwrite the two ends.
        places = np.repeat(bounds[:-1], lengths) + places_in(lengths)
        ids, offsets = np.pad(pieces.values.to_numpy(), 1)[places], offsets_of(lengths)
        ids[offsets[:-1]], ids[offsets[1:] - 1] = self.first, self.last
        return ids, lengths

    def _pieces(self, words: list[str]) -> pa.ListArray:
        if len(self._known) > MAX_WORDS:
            self._known = {}
        known = self._known
        new = [word for word in words if word not in known]
        encodings = self.backend.encode_batch_fast(new, add_special_tokens=False)
        for word, encoding in zip(new, encodings, strict=True):
            known[word] = np.array(encoding.ids, np.int32).tobytes()
        ids = [known[word] for word in words]
        counts = np.fromiter(map(len, ids), np.int32, len(ids)) // 4
        return pa.ListArray.from_arrays(offsets_of(counts), np.frombuffer(b"".join(ids), np.int32))
