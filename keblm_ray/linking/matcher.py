"""Finds a dictionary's names in documents, with no model and no labels.

An Aho-Corasick automaton over stems proposes places. `meanings.py` checks each against the names
as they are written, and `surroundings.py` against its document. Coordinations are added here.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import regex
from ahocorasick_rs import BytesAhoCorasick, Implementation

from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.long_forms import FUNCTION_WORDS
from keblm_ray.linking.meanings import MINUS, Meaning, Meanings, joined
from keblm_ray.linking.patterns import CODE_BYTES, MAX_WORDS, Patterns
from keblm_ray.linking.segmentation import WORD, Offsets
from keblm_ray.linking.stems import POSSESSIVE, WORDS_CACHED, bases_of, stem_of
from keblm_ray.linking.surroundings import (
    add_short_forms,
    is_changed_by_neighbours,
    is_in_capitals,
    within_blocks,
    without_false_inversions,
)

VERSION = 1
"""Raise it with any change to the patterns, or to what the matcher finds."""
MAX_CONJUNCT = 3
"""An item of a coordination has at most this many words of its own."""

_WORDS = regex.compile(rf"[\s\x1c-\x1f]*+(?:{WORD.pattern}|\p{{Cf}}|$)")
_PLAIN_WORDS = re.compile(r"\s*+(?:[a-zA-Z0-9]++[^\W_]*+|[^\W_]++|\S|$)")
"""Finds the same words four times as fast, in a text without `_MARKS`."""
_MARKS = regex.compile(r"[\p{M}\p{Cf}]")
_ASIDE = re.compile(r"\s[(\[](?=[^\s)\]]{0,10}[A-Z])[^\s()\[\]]{2,12}[)\]](?=[\s-]++\w)")
"""Matches a short form in brackets, which may stand within a name."""
_UNKNOWN = bytes(CODE_BYTES)
_SMALL_WORDS = frozenset(f" {word}" for word in FUNCTION_WORDS)
"""Most proposals are such a word for an acronym, as "was" is for WAS. To skip them saves time."""
_CONJUNCTIONS = frozenset({"and", "or", "/", "&"})
_SEPARATORS = _CONJUNCTIONS | {","}


class Found(NamedTuple):
    start: int
    end: int
    meaning: Meaning


class _Words(NamedTuple):
    """Holds a document's words and punctuation marks, each with the white space before it."""

    spaced: list[str]
    codes: list[bytes]
    ends: list[int]

    def word(self, place: int) -> str:
        return self.spaced[place].lstrip()

    def offsets(self, first: int, stop: int) -> Offsets:
        return self.ends[first] - len(self.spaced[first].lstrip()), self.ends[stop - 1]


class _Codes(dict[str, bytes]):
    """Gives each word the codes of its stems. A plain dict is twice as fast as an `lru_cache`."""

    def __init__(self, of_stems: dict[str, bytes]) -> None:
        self._of_stems = of_stems

    def __missing__(self, spaced: str) -> bytes:
        if len(self) >= WORDS_CACHED:
            self.clear()
        if (word := spaced.lstrip()) != spaced:
            codes = self[word]
        else:
            codes = b"".join([self._of_stems.get(stem_of(x), _UNKNOWN) for x in bases_of(word)])
        self[spaced] = codes
        return codes


class Matcher:
    """Matches one dictionary. `patterns` may come from a cache, which workers then share."""

    def __init__(self, dictionary: Dictionary, patterns: Patterns | None = None) -> None:
        patterns = patterns or Patterns.of(dictionary)
        self.dictionary = dictionary
        keys = (key for batch in patterns.patterns.to_batches(65_536) for key in batch[0].tolist())
        self._automaton = BytesAhoCorasick(keys, implementation=Implementation.ContiguousNFA)
        self._codes = _Codes(patterns.codes())
        self._meaning = lru_cache(WORDS_CACHED)(Meanings(dictionary, patterns).of)

    def find(self, text: str, nested: bool = False) -> list[Found]:
        """Returns the longest mentions in their order, and with `nested` also those within them."""
        return longest_first(text, self.meanings(text), nested)

    def meanings(self, text: str) -> dict[Offsets, Meaning]:
        """Returns every place that has a name or its short form, though they may overlap."""
        plain = POSSESSIVE.sub("  ", text)
        words = self._words(plain)
        places = dict(self._names_around_asides(plain, words)) | dict(self._names_in(plain, words))
        if not places:
            return {}
        places = dict(self._coordinations(words, places)) | places
        meanings = {words.offsets(*place): meaning for place, meaning in places.items()}
        meanings = without_false_inversions(text, within_blocks(text, meanings))
        add_short_forms(text, meanings)
        return meanings

    def _words(self, text: str) -> _Words:
        is_plain = text.isascii() or not _MARKS.search(text)
        spaced = (_PLAIN_WORDS if is_plain else _WORDS).findall(text)
        codes = list(map(self._codes.__getitem__, spaced))
        return _Words(spaced, codes, list(accumulate(map(len, spaced))))

    def _matches(self, codes: list[bytes]) -> Iterator[tuple[int, int, int]]:
        """Yields each pattern among whole words, with its first word and the one after its last."""
        found = self._automaton.find_matches_as_indexes(b"".join(codes), overlapping=True)
        edges = list(accumulate(map(len, codes), initial=0)) if found else []
        for pattern, first_byte, stop_byte in found:
            first, stop = bisect_right(edges, first_byte) - 1, bisect_left(edges, stop_byte)
            if edges[first] == first_byte and edges[stop] == stop_byte:
                yield pattern, first, stop

    def _names_in(self, text: str, words: _Words) -> Iterator[tuple[Offsets, Meaning]]:
        """Yields the first word and the word after the last, for each name that the text has."""
        for pattern, first, stop in self._matches(words.codes):
            if stop - first == 1 and words.spaced[first] in _SMALL_WORDS:
                continue
            start, end = words.offsets(first, stop)
            meaning = self._meaning(pattern, text[start:end])
            if MINUS.match(text, end) and (minus := self._meaning(pattern, text[start : end + 1])):
                meaning, stop = minus, stop + 1
            if meaning and not is_changed_by_neighbours(text, start, end):
                if meaning.is_everyday_word and is_in_capitals(text, start, end):
                    meaning = meaning._replace(needs_support=True)
                yield (first, stop), meaning

    def _names_around_asides(self, text: str, words: _Words) -> Iterator[tuple[Offsets, Meaning]]:
        """Yields each name that a short form interrupts, as in "von Willebrand (VW) disease"."""
        for aside in _ASIDE.finditer(text) if "(" in text or "[" in text else ():
            opens, after = (bisect_right(words.ends, at) for at in aside.span())
            before = max(0, opens - MAX_WORDS)
            codes = words.codes[before:opens] + [b""] * (after - opens)
            for pattern, first, stop in self._matches(codes + words.codes[after : after + 4]):
                if (first := before + first) < opens and (stop := before + stop) > after:
                    start, end = words.offsets(first, stop)
                    written = text[start : aside.start()] + text[aside.end() : end]
                    meaning = self._meaning(pattern, written)
                    if meaning and not is_changed_by_neighbours(text, start, end):
                        yield (first, stop), meaning

    def _coordinations(
        self, words: _Words, names: dict[Offsets, Meaning]
    ) -> Iterator[tuple[Offsets, Meaning]]:
        """Yields each list whose items share their last or their first words with a name."""
        for (first, stop), meaning in names.items():
            if stop - first < 2:
                continue
            if first > 1 and words.word(first - 1).lower() in _CONJUNCTIONS:
                for split in range(first + 1, stop):
                    if found := list(self._conjuncts(words, first, -1, range(split, stop), names)):
                        others = [other for _, other in reversed(found)]
                        yield (found[-1][0], stop), joined([*others, meaning])
                        break
            if stop + 1 < len(words.codes) and words.word(stop).lower() in _SEPARATORS:
                for split in range(stop - 1, first, -1):
                    found = list(self._conjuncts(words, stop - 1, 1, range(first, split), names))
                    between = map(words.word, range(stop, found[-1][0] if found else 0))
                    if not _CONJUNCTIONS.isdisjoint(map(str.lower, between)):
                        others = [other for _, other in found]
                        yield (first, found[-1][0] + 1), joined([meaning, *others])
                        break

    def _conjuncts(
        self, words: _Words, edge: int, step: int, shared: range, names: dict[Offsets, Meaning]
    ) -> Iterator[tuple[int, Meaning]]:
        """Walks away from the word `edge`, and yields each item's farthest word and its meaning.

        An item makes a name with the `shared` words. One that is a name by itself ends the list,
        as "fever" does in "fever and chest pain".
        """
        inside = range(len(words.codes))
        while (near := edge + step) in inside and words.word(near).lower() in _SEPARATORS:
            while near in inside and (
                words.word(near).lower() in _SEPARATORS or not words.codes[near]
            ):
                near += step
            for far in range(near + step * (MAX_CONJUNCT - 1), near - step, -step):
                item = range(min(near, far), max(near, far) + 1)
                if far not in inside or near not in inside or not words.codes[far]:
                    continue
                if (item.start, item.stop) in names:
                    return
                if meaning := self._meaning_of_words(
                    words, [*item, *shared] if step < 0 else [*shared, *item]
                ):
                    yield (edge := far), meaning
                    break
            else:
                return

    def _meaning_of_words(self, words: _Words, places: list[int]) -> Meaning | None:
        codes = b"".join(words.codes[place] for place in places)
        for pattern, _, _ in self._matches([codes]):  # As one word, they must all match.
            kept = (words.word(place) for place in places if words.codes[place])
            return self._meaning(pattern, " ".join(kept))
        return None


def longest_first(text: str, meanings: dict[Offsets, Meaning], nested: bool) -> list[Found]:
    """Prefers longer mentions. One within another is kept only if it has another concept."""
    named = {meaning.concept_id for meaning in meanings.values() if not meaning.needs_support}
    chosen, owners = [], list[Meaning | None]([None]) * len(text)
    for start, end in sorted(meanings, key=lambda place: (place[0] - place[1], place)):
        meaning = meanings[start, end]
        if meaning.needs_support and meaning.concept_id not in named:
            continue
        around = owners[start] or owners[end - 1]
        if not around or (nested and around.concepts != meaning.concepts):
            chosen.append(Found(start, end, meaning))
            owners[start:end] = [meaning] * (end - start)
    return sorted(chosen, key=lambda found: (found.start, -found.end))
