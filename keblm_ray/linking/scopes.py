"""Works out how far a denial reaches: to the end of its clause, or of the list under it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property

from keblm_ray.linking.segmentation import NARROW, Offsets, find_blocks, find_sentences

REACH = 200
"""A denial ends where this many characters pass without a mention or a comma."""

_TOKEN = re.compile(r"[\r\n]\s*+|(?:[wsh]/[op]?|[rc]/o)(?!\w)|\d++\.\d++|\w++|\S", re.IGNORECASE)
_HEADING_END = re.compile(r"([^\r\n:.,;]{0,40}?)(:?)[ \t]*+[\r\n]\s*+")
_BULLET = re.compile(r"(?:[^\w\s(+]|\(?\w{1,2}[.)](?=\s)|o(?=\s))[ \t]*+")
_LABEL = re.compile(r"[^\r\n:]{1,40}:")
_PREPOSITION = re.compile(r"\s++(?:in|of|on|for|from|to|with|between|was|were)\b", re.IGNORECASE)
_OWN_VERB = re.compile(
    r"\s++(?:is|has|persists|continues|remains|present|positive|improv\w+|worse\w*)\b|\s*+\(\+\)",
    re.IGNORECASE,
)


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_VERBS = word_set(
    "is are was were has have had does did do will would should can cannot could may might must"
    " remains remain remained"
)
_NEW_CLAUSE = _VERBS | word_set(
    "but however although though yet whereas while except apart aside besides other_than despite"
    " instead rather only just still because therefore thus hence so which who whose whom whether"
    " if unless until then he she they we i it there reports reported endorses endorsed admits"
    " admitted complains complained complaining c/o presents presented presenting states stated"
    " notes says shows showed shown reveals revealed demonstrates demonstrated developed underwent"
    " received takes continues continued feels felt started treated given diagnosed positive pos"
    " present yes + ; | likely probably probable possible possibly suspect r/o recommend consider"
    " continue start plan no not without w/o denies denied negative neg occurred died"
)
_ASIDES = word_set(
    "with w/ in on at after before during since when following from due secondary among"
    " s/p under by than against via"
)
"""These begin a phrase about something else: "no bleeding from the ulcer"."""
_LEADS_ON = word_set(
    "consistent compatible associated problem problems difficulty difficulties trouble issues"
    " diagnosed suffer suffers suffered suffering evidence patient patients"
)
"""After these, an aside's first word leads on to what is denied: "no problems with vertigo"."""
_CHANGES = word_set(
    "change changes increase decrease reduction improvement worsening progression effect effects"
    " difference differences relief response benefit impact influence correlation association"
    " relationship relation link role cause causes etiology aetiology explanation reason source"
    " treatment treatments therapy cure medication medications control risk complication"
    " complications exacerbation growth data information studies study test tests testing"
)
"""With a preposition, these are denied in place of the mention: "no change in the headache"."""
_LINKS = word_set("test tests testing screen screening serology status now also all both since ( -")
_CONJUNCTIONS = word_set("and or nor /")
_BEFORE_OBJECT = word_set("have had has other_than")


class Scopes:
    """Collects which of a text's spans are denied. Cues must be given from left to right."""

    def __init__(self, text: str, spans: Sequence[Offsets]) -> None:
        self.text = text
        # Overlapping spans are read as one stretch, and their words are not looked at.
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(spans):
            if self._ends and start < self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._denied: set[int] = set()
        self._read_to = 0

    def is_in_span(self, start: int, end: int) -> bool:
        place = bisect_right(self._starts, start) - 1
        return place >= 0 and end <= self._ends[place]

    def is_denied(self, span: Offsets) -> bool:
        return bool(self._denied) and bisect_right(self._starts, span[0]) - 1 in self._denied

    def is_wrapped(self, at: int) -> bool:
        """Says whether the white space that ends at or after `at` lies within a block."""
        place = bisect_right(self._blocks, (at - 1, len(self.text))) - 1
        return place >= 0 and at < self._blocks[place][1]

    def deny_next(self, at: int) -> None:
        """Denies the span that begins at `at`, and those joined to it by "or"."""
        place = bisect_left(self._starts, at)
        while place < len(self._starts) and self._starts[place] == at:
            self._denied.add(place)
            joint = _OR.match(self.text, self._ends[place])
            at, place = joint.end() if joint else -1, place + 1

    def deny_previous(self, at: int, is_list: bool = True) -> bool:
        """Denies the span just before `at`, and says whether there is one."""
        place = bisect_right(self._ends, at) - 1
        if place < 0 or at - self._ends[place] > NARROW:
            return False
        gap = self.text[self._ends[place] : at]
        for token in _TOKEN.finditer(self.text, self._ends[place], at):
            word = token[0].lower()
            if not (self.is_wrapped(token.end()) if word.isspace() else _is_link(word)):
                return False
        if is_list and gap not in ("-", ""):
            self.deny_subject(self._ends[place])
        self._denied.add(place)
        return True

    def deny_subject(self, at: int) -> None:
        """Denies the subject of the clause whose verb is at or just before `at`."""
        last = bisect_right(self._ends, at) - 1
        if last < 0 or at - self._ends[last] > REACH // 2:
            return
        start, is_list, in_verb = at, False, True
        for token in reversed(list(_TOKEN.finditer(self.text, max(at - REACH, 0), at))):
            word = token[0].lower()
            if not self.is_in_span(*token.span()):
                if in_verb and (word in _VERBS or word in ("been", "which", ",") or _is_link(word)):
                    at = start = token.start()
                    continue
                is_list |= word in _CONJUNCTIONS
                if word in _NEW_CLAUSE and is_list:
                    # In "she has asthma and fever is absent", the first verb has its own object.
                    joint = _JOINT.search(self.text, start, at)
                    start = joint.end() if joint else start
                if word in _NEW_CLAUSE or word == ":" or (word == "," and not is_list):
                    break
                if self._ends_sentence(token):
                    break
            start, in_verb = token.start(), False
        self._deny_clause(start, at, is_subject=True)

    def deny_following(self, at: int) -> None:
        """Denies the rest of the clause, or the list of which the cue is the heading."""
        place = bisect_left(self._starts, at)
        if at < self._read_to or place == len(self._starts):
            return
        heading = _HEADING_END.match(self.text, at)
        if heading and self._is_heading(heading, self._starts[place]):
            self._deny_list(heading.end())
        else:
            self._read_to = self._deny_clause(at, len(self.text))

    def _is_heading(self, heading: re.Match[str], next_span: int) -> bool:
        if next_span < heading.end():
            return False
        if heading[2]:
            return True
        if heading[1].lower().split()[-1:] not in ([], ["of"], ["for"], ["following"], ["any"]):
            return False
        before = self.text[max(heading.start() - NARROW, 0) : heading.start()]
        is_short = len(before) < NARROW or "\n" in before
        return is_short or bool(_BULLET.match(self.text, heading.end()))

    def _deny_list(self, at: int) -> None:
        """A list ends at a label, an empty line or a line that is not marked like its first."""
        text = self.text
        is_marked = bool(_BULLET.match(text, at))
        while at < len(text):
            bullet, line = _BULLET.match(text, at), _LINE.match(text, at)
            if not line or bool(bullet) != is_marked or _LABEL.match(text, at):
                return
            start = bullet.end() if bullet else at
            self._read_to = self._deny_clause(start, line.end(1), is_item=True)
            if not is_marked and self._read_to < line.end(1) and line[1].rstrip()[-1:] != ",":
                return
            if self._read_to <= start and is_marked:
                return
            if line[2].count("\n") > 1 and not (is_marked and _BULLET.match(text, line.end())):
                return
            at = line.end()

    def _deny_clause(
        self, at: int, end: int, is_subject: bool = False, is_item: bool = False
    ) -> int:
        """Denies the spans from `at` to the end of the clause, and returns where that is."""
        text, starts = self.text, self._starts
        place = bisect_left(starts, at)
        previous, depth, commas, is_aside, has_object, has_or = "", 0, 0, False, False, False
        limit = at + REACH
        while (token := _TOKEN.search(text, at, end)) and token.start() < limit:
            if place == len(starts):
                break
            if starts[place] < token.end():
                at = self._ends[place]
                may_be_subject = previous == "and" or (previous == "," and commas == 1)
                if may_be_subject and not is_subject and _OWN_VERB.match(text, at):
                    return token.start()
                if not is_aside:
                    self._denied.add(place)
                place, previous, has_object, limit = place + 1, "", True, at + REACH
                continue
            word, at = token[0].lower(), token.end()
            if word not in _NOTABLE and not word.isspace():
                previous = word
                continue
            if word in _NEW_CLAUSE or (word == "than" and previous == "other"):
                if has_object or not _continues_denial(previous, word):
                    return token.start()
            elif word == ",":
                if has_or and not _OR_AHEAD.match(text, at):
                    return token.start()
                commas, is_aside, limit = commas + 1, False, at + REACH
            elif word in ("or", "nor"):
                has_or, is_aside = has_object and previous != "and", is_aside and commas == 0
            elif word in _ASIDES:
                is_aside |= previous not in _LEADS_ON or is_subject or has_object
            elif word in _CHANGES:
                if _PREPOSITION.match(text, at):
                    if not (commas or has_object):
                        return token.start()
                    is_aside = True
            elif word in "()":
                depth += 1 if word == "(" else -1
                if depth < 0:
                    return token.start()
            elif word == ":":
                if has_object or previous not in _INTRODUCES:
                    return token.start()
            elif self._ends_sentence(token):
                return token.start()
            if not word.isspace():
                previous = word
        return min(token.start(), end) if token else end

    def _ends_sentence(self, token: re.Match[str]) -> bool:
        if token[0].isspace():
            return not self.is_wrapped(token.end())
        if token[0] != ".":
            return token[0] in "!?•"
        start = max(token.start() - NARROW, 0)
        if not _ABBREVIATION.search(self.text, max(token.start() - 7, 0), token.end()):
            return True
        around = " ".join(self.text[start : token.end()].split())
        sentences = find_sentences(around + self.text[token.end() : token.end() + NARROW])
        return any(end == len(around) for _, end in sentences)

    @cached_property
    def _blocks(self) -> list[Offsets]:
        return find_blocks(self.text)


_OR = re.compile(r"\s*+(?:,?\s*n?or\s|/)\s*+", re.IGNORECASE)
_OR_AHEAD = re.compile(r"[^.;]{0,200}?(?:,|\b(?:n?or|and)\b)", re.IGNORECASE)
_JOINT = re.compile(r",|\band\b", re.IGNORECASE)
_LINE = re.compile(r"([^\r\n]++)(\s*+)")
_ABBREVIATION = re.compile(r"\b(?:[a-z]|vs|dr|st|mrs?|ms|approx|incl|abd|hx|pt)\.$", re.IGNORECASE)
_INTRODUCES = word_set("of for following including include includes any to") | {""}
_NOTABLE = _NEW_CLAUSE | _ASIDES | _CHANGES | word_set(", or nor ( ) : . ! ? •")


def _is_link(word: str) -> bool:
    return word in _LINKS or (word.endswith("ly") and not word.endswith(("megaly", "aly")))


def _continues_denial(previous: str, word: str) -> bool:
    """Allows a verb before the first mention, as in "no patient developed a rash"."""
    subjects = (
        "",
        "patient",
        "patients",
        "subject",
        "subjects",
        "she",
        "he",
        "that",
        "ever",
        "has",
    )
    verbs = ("had", "has", "have", "developed", "showed", "reported", "she", "he", "shown")
    return previous in subjects and word in verbs
