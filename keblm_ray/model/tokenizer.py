"""Tokenizes texts as a backbone does, without transformers, so that Ray Data's tasks start fast."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from keblm_ray.model.batch import Batch, Integers, offsets_of, runs_from

LONG_TEXT = 32_768
"""A text of more characters is cut first, since the library would tokenize all of it."""
TOKENS_IN_A_WORD = 100
"""WordPiece gives a word at most so many. Cutting a text changes only those of its last word."""
MAX_WORDS = 400_000
"""So many words take about 60 MB. A `WordCache` that is full starts again."""


class Window(NamedTuple):
    """A window is a stretch of a passage that fits the backbone. Exactly one tags each word."""

    ids: list[int]
    first_tokens: Integers
    """The words that this window tags begin at these positions in `ids`."""
    labels: Integers


@dataclass(frozen=True)
class Tokenizer:
    definition: str = field(repr=False)
    """It holds the JSON of a `tokenizers.Tokenizer`."""
    size: int
    mask_id: int
    special_ids: tuple[int, ...]
    max_length: int
    """The backbone has positions for this many tokens, or a sentence encoder reads this many."""
    prompt: str = ""
    """A call puts this before each text. Only a sentence encoder has one."""
    lower_case: bool = False
    """If set, a call lower-cases each text for a vocabulary that has capitals."""

    def __call__(self, texts: list[str], max_length: int) -> Batch:
        """Tokenizes `texts`, each cut to `max_length` tokens with its special tokens.

        A prompt comes on top of `max_length`, within the tokenizer's own limit.
        """
        max_length = self._limit(max_length)
        if self.prompt or self.lower_case:
            texts = list(map(self._prepared, texts))
        texts = [self._start_of(text) if len(text) > LONG_TEXT else text for text in texts]
        if cache := _word_cache(self.definition):
            return Batch.of_all_tokens(*cache(texts, max_length))
        ids = [text.ids for text in _backend(self.definition, max_length).encode_batch_fast(texts)]
        lengths = np.fromiter(map(len, ids), np.int32, len(ids))
        flat = np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum())
        return Batch.of_all_tokens(flat, lengths)

    def is_cut(self, texts: Sequence[str], max_length: int) -> list[bool]:
        """Says which texts a call with this `max_length` would cut."""
        limit = self._limit(max_length)
        lengths = replace(self, max_length=limit + 1)(list(texts), limit + 1).lengths
        return (lengths > limit).tolist()

    @property
    def prompt_length(self) -> int:
        return len(self.pieces([self._prepared("")])[0]) if self.prompt else 0

    @property
    def is_uncased(self) -> bool:
        normalizer = _backend(self.definition, None).normalizer
        return normalizer is not None and "A" not in normalizer.normalize_str("A")

    def spells_special_token(self, text: str) -> bool:
        """Says whether transformers would find a special token in what is plain text to us."""
        backend = _backend(self.definition, None)
        return any(backend.id_to_token(id) in text for id in self.special_ids)

    def pieces(self, texts: list[str]) -> list[list[int]]:
        """Returns each text's tokens, uncut and without special ones."""
        backend = _backend(self.definition, None)
        return [text.ids for text in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def word_pieces(self, words: Iterable[str]) -> list[list[int]]:
        """Returns each word's tokens as they are within a sentence. Every word has at least one."""
        # The space makes each a word's start for RoBERTa. BERT drops some characters whole.
        *pieces, unknown = self.pieces([*(f" {word}" for word in words), "?"])
        return [word or unknown for word in pieces]

    def spell(self, text: str) -> list[str]:
        """Returns the tokens of `text`, each as the text spells it, or else by its name."""
        encoding = _backend(self.definition, self.max_length).encode(text)
        spans = zip(encoding.offsets, encoding.tokens, strict=True)
        return [text[start:end].strip() or name for (start, end), name in spans]

    def ids_once_added(self, tokens: tuple[str, ...]) -> list[int]:
        """Returns the ids that transformers gives these special tokens, if added in this order."""
        return _ids_once_added(self.definition, tokens)

    def free_tokens(self, max_length: int, parts: int) -> int:
        """Counts the tokens that a text of one or two parts may have, beside the special ones."""
        special = sum(len(run) for run, _ in _template(self.definition, parts) if run)
        return min(max_length, self.max_length) - special

    def frame(self, texts: Sequence[Sequence[list[int]]]) -> Batch:
        """Puts the special tokens around each text, which is one list of `pieces`, or a pair."""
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

    def frame_windows(self, windows: Sequence[Window]) -> Batch:
        """Makes a batch whose rows are the first tokens of the words that the windows tag."""
        batch = self.frame([[window.ids] for window in windows])
        starts = batch.offsets[:-1] + 1  # Every supported encoder has one special token in front.
        rows = [at + window.first_tokens for at, window in zip(starts, windows, strict=True)]
        labels = [window.labels for window in windows]
        return replace(batch, rows=np.concatenate(rows), labels=np.concatenate(labels))

    def _limit(self, max_length: int) -> int:
        return min(max_length + self.prompt_length, self.max_length)

    def _prepared(self, text: str) -> str:
        text = self.prompt + text
        # The library lower-cases each letter by itself, where Python knows a final sigma.
        return "".join(map(str.lower, text)) if self.lower_case else text

    def _start_of(self, text: str) -> str:
        """Cuts off what the backbone has no positions for, if that is most of the text."""
        [tokens] = self.pieces([text[:LONG_TEXT]])
        return text[:LONG_TEXT] if len(tokens) > self.max_length + TOKENS_IN_A_WORD else text


def fit(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns how many tokens two parts keep, if the longer one loses a token until they fit."""
    kept = min(first, max(room - second, (room + (first > second)) // 2))
    return kept, min(second, room - kept)


@lru_cache(maxsize=4)
def _ids_once_added(definition: str, tokens: tuple[str, ...]) -> list[int]:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.add_special_tokens(list(tokens))
    return [backend.token_to_id(token) for token in tokens]


@lru_cache(maxsize=8)
def _template(definition: str, parts: int) -> list[tuple[list[int] | None, int]]:
    """Returns the runs of special tokens, with None where a part goes, and their token types."""
    sample = _backend(definition, None).encode(*["a"] * parts)
    tokens = zip(sample.ids, sample.special_tokens_mask, sample.type_ids, strict=True)
    return [
        ([id for id, _, _ in run] if is_special else None, segment)
        for (is_special, segment), run in groupby(tokens, key=lambda token: token[1:])
    ]


@lru_cache(maxsize=4)
def _word_cache(definition: str) -> "WordCache | None":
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


class WordCache:
    """Tokenizes as BERT does, with each distinct word put through the library only once.

    No step of WordPiece looks across a space, so a text's tokens are its words', end to end.
    """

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
        """Returns all texts' ids, end to end, and how many each text has."""
        split = pc.split_pattern(pa.array(texts, pa.string()), " ")
        words = split.values.dictionary_encode()
        pieces = self._pieces(words.dictionary.to_pylist()).take(words.indices)
        bounds = pieces.offsets.to_numpy()[split.offsets.to_numpy()]
        lengths = np.minimum(np.diff(bounds) + 2, max_length)

        # These find each token in `pieces`. The special tokens then overwrite the two ends.
        places = runs_from(bounds[:-1], lengths)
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
