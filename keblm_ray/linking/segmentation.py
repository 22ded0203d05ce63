"""Splits a text into blocks, sentences and words. All offsets index the text as it was given.

A *block* is a stretch that no mention crosses: a paragraph, a heading or an item of a list. A line
break ends a block, unless the line was only wrapped there. Which of the two it is must be judged
from the layout, from letter case and from a few English words.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

import regex
import sentencex

Offsets = tuple[int, int]
"""A stretch of a text has a start and an exclusive end."""
Tokenize = Callable[[list[str]], list[list[int]]]

WIDE = 50
"""A line of this many characters is more likely wrapped than an item of a list."""
NARROW = 30
"""Prose is hardly ever wrapped at fewer characters."""
RAGGED = 0.85
"""Lines that were wrapped in a proportional font may be full at this share of the longest."""
SENTENCE_CHUNK = 10_000
"""sentencex gets this many characters at once, since quotes make its time quadratic."""

_BREAK = r"(?:\r*\n|[\r\v\x85\u2028])"
_WRAP = rf"[ \t]*+{_BREAK}[ \t]*+"
_INVISIBLE = regex.compile(rf"\xad{_WRAP}|\p{{Cf}}")
_LETTER = r"[\p{L}\p{N}\p{M}]"
WORD = regex.compile(
    rf"{_LETTER}++(?:(?:{_INVISIBLE.pattern})++{_LETTER}++)*+|[^\s\x1c-\x1f\p{{Cf}}]\p{{M}}*+"
)
_AFTER_HYPHEN = regex.compile(rf"(?<=\S-){_WRAP}(?!(?:and|or|to)\s)")
_HYPHENATED = regex.compile(rf"(?<!{_LETTER})(\p{{L}}{{2,}}+)[-\u2010]{_WRAP}(\p{{Ll}}{{2,}}+)\b")
_TYPOGRAPHY = str.maketrans(
    {"\u2010": "-", "\u2011": "-"}
    | {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
)

_LINE = re.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")
_ONE_BREAK = re.compile(_BREAK)
_BULLET = regex.compile(
    r"[•◦▪▫■□●○‣\u2043·➢►→✓☐☑☒\uf0a7\uf0b7]|[-–—*+#]++(?:\s|(?=\p{L}))|\[[ xX]?\]"
    r"|(?:\(?(?:\d{1,2}|[a-z]|[ivx]{2,4})\)|\d{1,2}\.)(?:\s|(?=\p{L}{2}))"
)
_MARKER = regex.compile(rf"{_BULLET.pattern}|[a-z]\.(?:\s|(?=\p{{L}}{{2}}))")
"""A letter with a full stop may mark an item too, but may as well begin "e. coli"."""
_LABEL = regex.compile(r"\p{Lu}[\w/&'-]*+(?: [\w/&'-]++){0,4}:(?:\s+|$)")
_COLUMNS = re.compile(r"\w\t+\w|\w {3,}\w|^\|.*\|$")
_ENDS_SENTENCE = re.compile(r"[.!?][\"'”\u2019)\]]?$")
_HAS_SENTENCE_END = re.compile(r"\w\w[\"'”\u2019)\]%]?[.!?][\"'”\u2019)\]]?(?:\s|$)")
_DANGLING = re.compile(
    r"(?:[,(\[\xad]|(?<!\S)(?i:an|the|of|and|or|with|without|for|to|from|by|in|on|at))$"
)
_ADJECTIVE = re.compile(
    r"(?:^|(?<=\w )|(?<=: ))(?!(?:ab)?normal|withdrawal|removal|interval|colic|ovary|clinic)"
    r"(?:[a-z]{2,}(?:al|ary|ic|ular|ous)|cardiac|acute|severe)$"
)
"""Matches a last word that waits for its noun, as "renal" does, but not in "asthma, chronic"."""
_HYPHEN = re.compile(r"[a-z][-\u2010]$")
_CLAUSE = re.compile(
    r"\b(?:he|she|we|they|it|his|her|their|this|these|there|which|that|who|patients?|pt|is|are|was"
    r"|were|has|have|had|been|denie[sd]|report(?:s|ed)|present(?:s|ed)|show(?:s|ed)|developed)\b",
    re.IGNORECASE,
)
"""These words occur in sentences, and hardly ever in the name of a finding or a drug."""


def find_words(text: str) -> list[Offsets]:
    """Returns each run of letters and digits, and each other character that is visible.

    A word keeps its combining accents, and the soft hyphens and zero-width characters within it.
    """
    return [word.span() for word in WORD.finditer(text)]


def find_blocks(text: str) -> list[Offsets]:
    """Returns the paragraphs, headings and list items, without the white space around them."""
    blocks: list[Offsets] = []
    for lines in _paragraphs(text):
        for line, is_continuation in zip(lines, _continuations(lines), strict=True):
            start = blocks.pop()[0] if is_continuation else line.start
            blocks.append((start, line.start + len(line.text)))
    return blocks


def words_by_block(text: str, words: Sequence[Offsets]) -> list[tuple[int, int]]:
    """Returns the range of `words` that each block has, without an item's bullet or number."""
    ranges, done = [], 0
    for start, end in find_blocks(text):
        bullet = _BULLET.match(text, start, end)
        first = bisect_right(words, bullet.end() if bullet else start, done, key=itemgetter(1))
        done = bisect_left(words, end, first, key=itemgetter(0))
        ranges += [(first, done)] * (first < done)
    return ranges


def find_sentences(text: str) -> list[Offsets]:
    """Returns the sentences, without the white space around them. None crosses a block."""
    return [
        (block_start + start, block_start + end)
        for block_start, block_end in find_blocks(text)
        for start, end in _sentences_of_block(text[block_start:block_end])
    ]


def find_hyphenated(text: str, tokenize: Tokenize) -> list[Offsets]:
    """Returns the words that typesetting has divided between two lines, such as "hepa-titis".

    Such a word has fewer tokens whole than in halves, which "drug-induced" has not.
    """
    return [word.span() for word in _HYPHENATED.finditer(text) if _is_one_word(word, tokenize)]


def unwrap(text: str, tokenize: Tokenize | None = None) -> str:
    """Returns a word, a mention or a sentence as it would be typed on one line.

    It has single spaces, composed accents, plain hyphens, and no ligature or invisible character.
    With `tokenize`, the words of `find_hyphenated` lose their hyphens.
    """
    if text.isascii() and text.isalnum():
        return text
    if tokenize:
        text = _HYPHENATED.sub(
            lambda word: word[1] + word[2] if _is_one_word(word, tokenize) else word[0], text
        )
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).translate(_TYPOGRAPHY)
    return " ".join((_AFTER_HYPHEN.sub("", text) if "-" in text else text).split())


def _is_one_word(halves: regex.Match[str], tokenize: Tokenize) -> bool:
    whole, first, second = tokenize([f" {halves[1]}{halves[2]}", f" {halves[1]}", f" {halves[2]}"])
    return len(whole) < len(first) + len(second)


@dataclass
class _Line:
    start: int
    text: str
    """It has no white space at either end."""
    indent: int
    marker: str
    """This is its bullet or number, if it begins with something like one."""
    is_full: bool = False
    """The first word of the next line would not have fitted on it."""
    is_wide: bool = False
    """It is full, at a width at which prose is wrapped."""
    reaches_stop: bool = False
    """A sentence ends in it, or in the lines that may continue it."""

    @property
    def width(self) -> int:
        return self.indent + len(self.text)

    @property
    def body(self) -> str:
        """Returns the text after the marker, and after a label such as "Diagnoses:"."""
        body = self.text[len(self.marker) :].lstrip()
        return body[label.end() :] if (label := _LABEL.match(body)) else body


def _paragraphs(text: str) -> Iterator[list[_Line]]:
    """Yields each run of lines that no empty line or page break interrupts."""
    lines, end = list[_Line](), 0
    for found in _LINE.finditer(text):
        if not (stripped := found[0].strip()):
            continue
        if lines and not _ONE_BREAK.fullmatch(text, end, found.start()):
            yield lines
            lines = []
        indent, marker = len(found[0]) - len(found[0].lstrip()), _MARKER.match(stripped)
        lines.append(_Line(found.start() + indent, stripped, indent, marker[0] if marker else ""))
        end = found.end()
    if lines:
        yield lines


def _measure(lines: list[_Line]) -> None:
    """Fills in what a line's neighbours say about it. A note may have several widths."""
    widths = [line.width for line in lines]
    lines[-1].reaches_stop = _has_stop(lines[-1].text)
    for place in reversed(range(len(lines) - 1)):
        line, below = lines[place : place + 2]
        needed = line.width + 1 + len(below.text.split(maxsplit=1)[0])
        line.is_full = needed > RAGGED * max(widths[max(place - 1, 0) : place + 3])
        line.is_wide = line.is_full and needed > WIDE
        may_go_on = (line.is_full and needed > NARROW) or below.text[0].islower()
        line.reaches_stop = _has_stop(line.text) or (may_go_on and below.reaches_stop)


def _continuations(lines: list[_Line]) -> Iterator[bool]:
    """Says for each line of a paragraph whether it continues the line above."""
    yield False
    if len(lines) == 1:
        return
    _measure(lines)
    # Wrapping may put a lone "2." or "-" at the start of a line, so one marker makes no list.
    is_list = sum(bool(line.marker) for line in lines) > 1
    is_continued = follows_item = False
    for above, line in pairwise(lines):
        is_item = line.marker and (is_list or not (above.is_wide and line.reaches_stop))
        is_continued = not (is_item or _LABEL.match(line.text)) and _is_wrapped(
            above, line, is_continued, follows_item
        )
        follows_item = not (is_continued or _ENDS_SENTENCE.search(above.text))
        yield is_continued


def _is_wrapped(above: _Line, line: _Line, is_continued: bool, follows_item: bool) -> bool:
    """Judges the break between two lines, of which the second has no marker or label.

    `is_continued` says that `above` itself continues a line, and `follows_item` that it comes
    after a heading or an item.
    """
    is_lower, is_capitalized = line.text[0].islower(), _is_capitalized(line.text)
    end = above.text[-30:]
    lacks_noun = is_lower and _ADJECTIVE.search(end) and (" " in end or not follows_item)
    if lacks_noun or _DANGLING.search(end) or _HYPHEN.search(end):
        return True
    if above.text.endswith(":") or _ENDS_SENTENCE.search(above.text):
        return above.is_wide or (is_lower and not above.text.endswith(":"))
    if above.text.endswith("-") and (is_lower or above.is_wide or is_continued):
        return True
    if _COLUMNS.search(above.body) and _COLUMNS.search(line.body) and not line.reaches_stop:
        return False

    is_prose = bool(_CLAUSE.search(above.body) or _HAS_SENTENCE_END.search(above.body))
    if is_continued and above.is_full and " " in above.text:
        is_prose |= above.is_wide or line.reaches_stop
    # An item may be as long as a wrapped line, and the last of a list may have a full stop.
    reads_on = bool(
        _CLAUSE.search(line.text.partition(" ")[2])
        or _HAS_SENTENCE_END.search(line.text[:-2])
        or (above.is_wide and line.is_wide and not (follows_item and is_capitalized))
    )
    is_hanging = bool(above.marker) and above.is_full and line.indent > above.indent
    if is_hanging and (is_lower or above.is_wide):
        return True
    if is_capitalized:
        is_title = above.is_wide and (reads_on or (_has_stop(line.text) and not follows_item))
        return above.is_full and line.reaches_stop and (is_prose or is_title)
    if not (is_lower or above.is_full):
        return False

    begins_sentence = is_lower and _is_capitalized(above.body) and " " in above.body
    if above.is_wide and (is_prose or begins_sentence or (is_lower and above.marker)):
        return True
    is_long = above.is_full and above.width > NARROW and not follows_item
    ends_sentence = begins_sentence and (_has_stop(line.text) or line.text.count(" ") > 2)
    is_sentence = is_prose or is_long or ends_sentence or reads_on
    return (is_lower and is_prose) or (line.reaches_stop and is_sentence)


def _is_capitalized(text: str) -> bool:
    """An acronym does not count, since it has its capitals anywhere in a sentence."""
    return text[:1].isupper() and not text[1:2].isupper()


def _has_stop(text: str) -> bool:
    return bool(_ENDS_SENTENCE.search(text[-2:]) or _HAS_SENTENCE_END.search(text))


def _sentences_of_block(block: str) -> Iterator[Offsets]:
    # sentencex 1.0.32 panics on a space outside ASCII between a capital and a full stop.
    flat, at = re.sub(r"\s", " ", block).encode(errors="replace").decode(), 0
    while at < len(flat):
        chunk = flat[at : at + SENTENCE_CHUNK]
        found = sentencex.get_sentence_boundaries("en", chunk)
        starts = sorted({0, *(sentence["start_index"] for sentence in found)})
        # The last sentence of a chunk may go on in the next, which then begins with it.
        is_cut = at + len(chunk) < len(flat) and starts[-1] > len(chunk) // 2
        bounds = starts if is_cut else [*starts, len(chunk)]
        for start, end in pairwise(bounds):
            if sentence := chunk[start:end].strip():
                first = at + chunk.index(sentence, start)
                yield first, first + len(sentence)
        at += bounds[-1]
