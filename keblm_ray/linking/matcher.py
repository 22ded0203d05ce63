"""Finds a dictionary's names in documents, with no model and no labels.

An Aho-Corasick automaton over stems proposes places. Each is then checked against the names as they
are written, and the document's own short forms and coordinations are added.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex
from ahocorasick_rs import BytesAhoCorasick, Implementation

from keblm_ray.linking.acronyms import WrittenName, case_disagrees, rests_on_acronym
from keblm_ray.linking.calibration import ACRONYM_CONFIDENCE, EQUAL_NAME_CONFIDENCE
from keblm_ray.linking.definitions import Definition, find_definitions, singular
from keblm_ray.linking.dictionary import Concept, Dictionary
from keblm_ray.linking.normalization import normalize_name, short_word
from keblm_ray.linking.patterns import CODE_BYTES, MAX_WORDS, Patterns, as_in_text
from keblm_ray.linking.quantities import agreement, quantities
from keblm_ray.linking.segmentation import WORD, Offsets, find_blocks, unwrap
from keblm_ray.linking.stems import POSSESSIVE, WORDS_CACHED, bases_in, bases_of, stem_of

VERSION = 1
"""Raise it with any change to the patterns, or to what the matcher finds."""
# Each confidence is about how often such a match had the right id on the dev splits of
# NCBI-disease, BC5CDR-disease and GSC+, given that its span was right.
SAME_WORDS_CONFIDENCE = 0.92
"""The mention differs from a name only in plurals, British spellings or the order of its words."""
DERIVED_CONFIDENCE, COORDINATED_CONFIDENCE = 0.72, 0.72
LONGER_FORM_CONFIDENCE = 0.6
"""A short form has this confidence if only the end of its long form is a name."""
MAX_CONJUNCT = 3
"""An item of a coordination has at most this many words of its own."""

_WORDS = regex.compile(rf"[\s\x1c-\x1f\p{{Cf}}]*+(?:{WORD.pattern}|$)")
_PLAIN_WORDS = re.compile(r"\s*+(?:[a-zA-Z0-9]++[^\W_]*+|[^\W_]++|\S|$)")
"""Finds the same words four times as fast, in a text without `_MARKS`."""
_MARKS = regex.compile(r"[\p{M}\p{Cf}]")
_ASIDE = re.compile(r"\s[(\[](?=[^\s)\]]{0,10}[A-Z])[^\s()\[\]]{2,12}[)\]](?=[\s-]++\w)")
"""Matches a short form in brackets, which may stand within a name."""
_UNKNOWN = bytes(CODE_BYTES)
_LINE_BREAK = re.compile(r"[\n\r\v\f\x85\u2028\u2029]")
_CHANGED_BEFORE = re.compile(r"(?i)(?:\b(?:non|anti|pseudo)-\s*|\d[.,/:–-]|(?<![\w.)])\.|[<>≤≥])$")
_CHANGED_AFTER = re.compile(r"[.,/:–-]\d")
_MINUS = re.compile(r"[-–−](?![\w\n\r])")
_CONJUNCTIONS = frozenset({"and", "or", "/", "&"})
_SEPARATORS = _CONJUNCTIONS | {","}


class Meaning(NamedTuple):
    """Says what a stretch of text means, wherever it stands."""

    concepts: tuple[Concept, ...]
    """There are several for a coordination, such as "breast and ovarian cancer"."""
    confidence: float
    """The concepts are right with this probability, if the text is a mention at all."""
    needs_support: bool = False
    """An acronym of two letters counts only where its document also names the concept."""

    @property
    def concept_id(self) -> str:
        return "|".join(concept.concept_id for concept in self.concepts)

    @property
    def label(self) -> str:
        return "|".join(concept.label for concept in self.concepts)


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
        return _bare(self.spaced[place])

    def offsets(self, first: int, stop: int) -> Offsets:
        return self.ends[first] - len(self.word(first)), self.ends[stop - 1]


class _Codes(dict[str, bytes]):
    """Gives each word the codes of its stems. A plain dict is twice as fast as an `lru_cache`."""

    def __init__(self, of_stems: dict[str, bytes]) -> None:
        self._of_stems = of_stems

    def __missing__(self, spaced: str) -> bytes:
        if len(self) >= WORDS_CACHED:
            self.clear()
        if (word := _bare(spaced)) != spaced:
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
        self._names = patterns.patterns["names"].combine_chunks()
        keys = (key for batch in patterns.patterns.to_batches(65_536) for key in batch[0].tolist())
        self._automaton = BytesAhoCorasick(keys, implementation=Implementation.ContiguousNFA)
        self._sizes = np.bincount(dictionary.names["concept"].to_numpy())
        self._codes = _Codes(patterns.codes())
        self._meaning = lru_cache(WORDS_CACHED)(self._meaning_of)

    def find(self, text: str, nested: bool = False) -> list[Found]:
        """Returns the longest mentions in their order, and with `nested` also those within them."""
        plain = POSSESSIVE.sub("  ", text)
        words = self._words(plain)
        places = dict(self._names_around_asides(plain, words)) | dict(self._names_in(plain, words))
        if not places:
            return []
        places = dict(self._coordinations(words, places)) | places
        meanings = {words.offsets(*place): meaning for place, meaning in places.items()}
        meanings = _within_blocks(text, meanings)
        _add_short_forms(text, _definitions_at(text, meanings), meanings)
        return _chosen(text, meanings, nested)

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
            start, end = words.offsets(first, stop)
            if _is_changed_by_neighbours(text, start, end):
                continue
            if _MINUS.match(text, end) and (
                negative := self._meaning(pattern, text[start : end + 1])
            ):
                yield (first, stop + 1), negative
            elif meaning := self._meaning(pattern, text[start:end]):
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
                    if meaning and not _is_changed_by_neighbours(text, start, end):
                        yield (first, stop), meaning

    def _meaning_of(self, pattern: int, written: str) -> Meaning | None:
        """Chooses among the names of a pattern, or returns None if the text means none of them."""
        mention, names = unwrap(written), self.dictionary.names_at(self._names[pattern].as_py())
        concepts = self.dictionary.concepts_at([name.concept for name in names])
        ranked = {}
        for name, concept in zip(names, concepts, strict=True):
            as_written = WrittenName(as_in_text(name.name), concept.label, self.dictionary.has_case)
            if confidence := _confidence(mention, as_written):
                rank = confidence, name.uses, name.name == concept.label
                ranked[*rank, self._sizes[name.concept], -name.concept] = name, concept, as_written
        if not ranked:
            return None
        name, concept, as_written = ranked[best := max(ranked)]
        tied = {rank[-1] for rank in ranked if rank[:2] == best[:2]}
        needs_support = as_written.is_acronym and len(name.text) < 3
        return Meaning((concept,), round(best[0] / len(tied), 4), needs_support)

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
                        yield (found[-1][0], stop), _joined([*others, meaning])
                        break
            if stop + 1 < len(words.codes) and words.word(stop).lower() in _SEPARATORS:
                for split in range(stop - 1, first, -1):
                    found = list(self._conjuncts(words, stop - 1, 1, range(first, split), names))
                    between = map(words.word, range(stop, found[-1][0] if found else 0))
                    if not _CONJUNCTIONS.isdisjoint(map(str.lower, between)):
                        others = [other for _, other in found]
                        yield (first, found[-1][0] + 1), _joined([meaning, *others])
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
        for pattern, start, stop in self._automaton.find_matches_as_indexes(
            codes, overlapping=True
        ):
            if stop - start == len(codes):
                kept = (words.word(place) for place in places if words.codes[place])
                return self._meaning(pattern, " ".join(kept))
        return None


def _confidence(mention: str, name: WrittenName) -> float:
    """Returns how likely a mention with a name's stems means that name. It is 0 if it cannot."""
    text, theirs = normalize_name(mention), normalize_name(name.name)
    has_stray_dash = bool(_MINUS.fullmatch(mention[-1])) and not text.endswith("-")
    if has_stray_dash or agreement(quantities(text), quantities(theirs)) != "same":
        return 0
    if rests_on_acronym(mention, name):
        confidence = ACRONYM_CONFIDENCE.get(len(theirs.replace(" ", "")), EQUAL_NAME_CONFIDENCE)
        return confidence if _is_the_acronym(mention, name) else 0
    if case_disagrees(mention, name):
        return 0
    if text == theirs:
        return EQUAL_NAME_CONFIDENCE
    ours, others = (
        [base for base in bases_in(t) if base[0].isalnum()] for t in (mention, name.name)
    )
    if {*ours, "of"} == {*others, "of"}:
        return SAME_WORDS_CONFIDENCE
    # One word has nothing beside it to show that "activation" is no "activator".
    return DERIVED_CONFIDENCE if len(others) > 1 else 0


def _is_the_acronym(mention: str, name: WrittenName) -> bool:
    """Says whether a mention has the acronym's case, or is typed in lower case and is no word."""
    ours, theirs = short_word(mention), short_word(name.name)
    if ours and ours in (theirs, f"{theirs}s"):
        return not case_disagrees(mention, name)
    is_typed = (ours.islower() and len(ours) > 2) or not name.has_case or not name.is_acronym
    is_equal = normalize_name(mention) == normalize_name(name.name)
    return bool(ours) and is_typed and is_equal and not case_disagrees(mention, name)


def _is_changed_by_neighbours(text: str, start: int, end: int) -> bool:
    """Says whether a match is only part of its term, as in "non-Hodgkin lymphoma" or "0.5 mg"."""
    if start and not text[start - 1].isspace():
        before = _CHANGED_BEFORE.search(text, max(0, start - 8), start)
        if before and (text[start].isdigit() or before[0][0].isalpha()):
            return True
    return text[end - 1].isdigit() and bool(_CHANGED_AFTER.match(text, end))


def _bare(spaced: str) -> str:
    """Returns a word without the white space and the invisible characters before it."""
    if spaced.isascii():
        return spaced.lstrip()
    return word[0] if (word := WORD.search(spaced)) else ""


def _definitions_at(text: str, mentions: Iterable[Offsets]) -> list[Definition]:
    """Returns the definitions whose long or short form may be a mention. Others change nothing."""
    ends, written = sorted(end for _, end in mentions), {text[a:b] for a, b in mentions}

    def matters(start: int, end: int) -> bool:
        before = text[max(0, start - 20) : start - 1].rstrip(' \t\r\n"”\'\u2019,')
        has_mention = bisect_left(ends, max(0, start - 20) + len(before)) < bisect_right(ends, end)
        return has_mention or text[start:end].removesuffix("s") in written

    return find_definitions(text, matters)


def _within_blocks(text: str, meanings: dict[Offsets, Meaning]) -> dict[Offsets, Meaning]:
    """Drops the matches that run from one item of a list, or one paragraph, into the next."""
    broken = [place for place in meanings if _LINE_BREAK.search(text, *place)]
    if not broken:
        return meanings
    starts = [start for start, _ in find_blocks(text)]
    crossing = {(a, b) for a, b in broken if bisect_right(starts, a) != bisect_left(starts, b)}
    return {place: meaning for place, meaning in meanings.items() if place not in crossing}


def _add_short_forms(
    text: str, definitions: list[Definition], meanings: dict[Offsets, Meaning]
) -> None:
    """Gives each short form the meaning of its long form, or none if that has none."""
    seen = set()
    for definition in definitions:
        start, end = definition.long_at
        endings = [at for at, stop in meanings if stop == end]
        meaning = meanings[min(endings), end] if endings else None
        if meaning and min(endings) > start:
            confidence = min(meaning.confidence, LONGER_FORM_CONFIDENCE)
            meaning = meaning._replace(confidence=confidence)
        short = singular(definition.short)
        # The first definition also holds before it, as in a title.
        at = min(definition.short_at[0], start) if short in seen else 0
        seen.add(short)
        for place in _occurrences(text, short, at):
            if meaning:
                meanings[place] = meaning
            else:
                meanings.pop(place, None)


def _occurrences(text: str, short: str, at: int) -> Iterator[Offsets]:
    """Yields each place from `at` on where a short form, or its plural, is a whole word."""
    while (start := text.find(short, at)) >= 0:
        at = start + len(short)
        end = at + text.startswith("s", at)
        is_whole = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
        if is_whole and not _is_changed_by_neighbours(text, start, end):
            yield start, end


def _joined(parts: list[Meaning]) -> Meaning:
    concepts = {concept.concept_id: concept for part in parts for concept in part.concepts}
    confidence = min(COORDINATED_CONFIDENCE, *(part.confidence for part in parts))
    return Meaning(tuple(concepts.values()), confidence)


def _chosen(text: str, meanings: dict[Offsets, Meaning], nested: bool) -> list[Found]:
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
