"""Works out how far a denial reaches: to the end of its clause, or of the list under it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from keblm_ray.linking.segmentation import NARROW, Offsets, find_blocks, find_sentences

REACH = 200
"""A denial ends where this many characters pass without a mention or a comma."""


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def phrase(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern in which a space stands for any white space, since lines are wrapped."""
    return re.compile(pattern.replace(" ", r"\s++"), re.IGNORECASE)


_VERBS = word_set(
    "is are was were has have had does did do will would should can cannot could may might must"
    " remains remain remained"
)
_NEW_CLAUSE = _VERBS | word_set(
    "but however although though yet whereas while except apart aside besides despite instead"
    " rather only just still because therefore thus hence so which who whose whom whether if unless"
    " until then he she they we i it there reports reported endorses endorsed admits admitted"
    " complains complained complaining c/o presents presented presenting states stated notes says"
    " shows showed shown reveals revealed demonstrates demonstrated develop develops developed"
    " underwent received takes continues continued feels felt started treated given occurred died"
    " leads led resulted produces induces reduces prevents reducing affecting altering preventing"
    " likely probably probable possible possibly suspect r/o recommend consider continue start plan"
    " positive pos present yes no not without w/o denies denied negative neg + ; |"
)
_NEW_AFTER_JOINT = word_set(
    "the his her suggesting indicating consistent compatible suggestive concerning diagnosed"
    " mild moderate slight trace minimal some stable subsequent"
)
"""These begin a new clause after a comma or "and"."""
_EFFECTS = word_set(
    "reduced decreased increased affected altered prevented improved worsened causes caused"
)
"""These are verbs after a noun ("neither dose reduced"), and otherwise adjectives."""
_ASIDES = word_set(
    "with w/ in on at after before during since when following from due secondary among s/p under"
    " by than against via"
)
"""These begin a phrase about something else: "no bleeding from the ulcer"."""
_LEADS_ON = word_set(
    "consistent compatible associated problem problems difficulty difficulties trouble issues"
    " diagnosed suffer suffers suffered suffering evidence patient patients"
)
"""After these, an aside leads on to what is denied: "no problems with vertigo"."""
_TESTS = word_set("test tests testing study studies")
_RELATIONS = _TESTS | word_set(
    "change changes increase decrease reduction improvement worsening progression growth recovery"
    " effect effects difference differences relief response benefit impact influence correlation"
    " association relationship relation link linkage agreement role cause causes etiology aetiology"
    " explanation reason source determinant predictor factor factors risk susceptibility treatment"
    " treatments therapy cure medication medications control candidate need indication"
    " contraindication complication complications exacerbation data information correlations"
    " predisposition responsible"
)
"""With a preposition, these are denied in place of the mention: "no change in the headache"."""
_NOTABLE = _NEW_CLAUSE | _NEW_AFTER_JOINT | _EFFECTS | _ASIDES | _RELATIONS | set(",():")
_JOINTS = word_set(", and or nor /")
_BEFORE_COLON = word_set("of for following including include includes any to") | {""}
_SUBJECTS = word_set("patient patients subject subjects she he that ever has is was") | {""}
_HAVING = word_set("had has have is was developed showed shown reported she he")
"""After a subject, these lead on to what is denied: "no patient developed a rash"."""
_LINKS = word_set("test tests testing screen screening serology status now also all both since ( -")
"""These may stand between a mention and the cue after it."""

_TOKEN = re.compile(r"[\r\n]\s*+|(?:[wsh]/[op]?|[rc]/o)(?!\w)|\d++\.\d++|\w++|\S", re.IGNORECASE)
_PREPOSITION = phrase(r" (?:in|of|on|for|from|to|with|between|was|were|exists?)\b")
_OWN_VERB = phrase(
    r" (?:is|has|persists|continues|remains|present|positive|improv\w+|worse\w*)\b|\s*+\(\+\)"
)
_OR = phrase(r"\s*+(?:,?\s*+n?or |/\s*+)")
_JOINT = phrase(r",|\band\b")
_LIST_GOES_ON = phrase(rf"[^.;]{{0,{REACH}}}?(?:,|\b(?:n?or|and)\b)")
_ABBREVIATION = phrase(r"\b(?:[a-z]|vs|dr|st|mrs?|ms|approx|incl|abd|hx|pt)\.$")
_HEADING_END = re.compile(r"([^\r\n:.,;]{0,40}?)(:?)[ \t]*+[\r\n]\s*+")
_BULLET = re.compile(r"(?:[^\w\s(+]|\(?\w{1,2}[.)](?=\s)|o(?=\s))[ \t]*+")
_LINE = re.compile(r"([^\r\n]++)(\s*+)")
_NO_ITEM = phrase(
    r"[^\r\n:]{1,40}:|(?:assessment|impression|plan|diagnos[ie]s|history|exam\w*|medications)\b"
    r"(?! of)|(?:positive|reports|endorses|admits|complains)\b"
)
"""Matches the start of a line that heads something else."""


@dataclass(slots=True)
class _Clause:
    """Holds what has been read of a clause. Mentions count as the word "@"."""

    is_subject: bool
    previous: str = ""
    commas: int = 0
    brackets: int = 0
    has_mention: bool = False
    has_or: bool = False
    aside: str = ""
    """This is the word that began the present aside, if there is one."""
    aside_has_mention: bool = False

    def ends_at_mention(self, text: str, end: int) -> bool:
        """Says whether the mention has a verb of its own: "no fever and cough is better"."""
        may_be_subject = self.previous == "and" or (self.previous == "," and self.commas == 1)
        return may_be_subject and not self.is_subject and bool(_OWN_VERB.match(text, end))

    def ends_at_word(self, word: str, text: str, end: int) -> bool:
        """Reads a word that ends at `end`, and says whether it is outside the denial."""
        previous = self.previous
        if word in _NEW_CLAUSE:
            return self.has_mention or not (previous in _SUBJECTS and word in _HAVING)
        if word in _NEW_AFTER_JOINT:
            return previous in (",", "and")
        if word in _EFFECTS and previous not in _JOINTS and previous not in _BEFORE_COLON:
            return True
        if word == ":":
            return self.has_mention or previous not in _BEFORE_COLON
        if word == ",":
            return self._ends_at_comma(text, end)
        if word in _RELATIONS:
            return self._ends_at_relation(word, text, end)
        if word in "()":
            self.brackets += 1 if word == "(" else -1
            return self.brackets < 0
        if word in _ASIDES and (previous not in _LEADS_ON or self.is_subject or self.has_mention):
            self.aside = self.aside or word
        return word == "than" and previous == "other"

    def read_or(self) -> None:
        self.has_or = self.has_mention and self.previous != "and"
        if self.commas or not (self.aside_has_mention or self.aside in _RELATIONS):
            self.aside, self.aside_has_mention = "", False

    def _ends_at_comma(self, text: str, end: int) -> bool:
        # "No change in cough, wheeze or dyspnea" lists what is unchanged.
        if self.aside in _RELATIONS and self.aside_has_mention and not self.commas:
            return True
        self.commas, self.aside, self.aside_has_mention = self.commas + 1, "", False
        return self.has_or and not _LIST_GOES_ON.match(text, end)

    def _ends_at_relation(self, word: str, text: str, end: int) -> bool:
        if (self.is_subject and word in _TESTS) or not _PREPOSITION.match(text, end):
            return False
        # A change is often one item in a list of symptoms: "no change in vision, tinnitus".
        self.aside = word
        return not (self.commas or self.has_mention or word.startswith("change"))


class Scopes:
    """Collects which of a text's spans are denied. Cues must be given from left to right."""

    def __init__(self, text: str, spans: Sequence[Offsets]) -> None:
        self.text = text
        # Overlapping spans are read as one mention, whose words are not looked at.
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
        """No denial is read on from before this offset again, which keeps the time linear."""

    def is_in_span(self, start: int, end: int) -> bool:
        place = bisect_right(self._starts, start) - 1
        return place >= 0 and end <= self._ends[place]

    def is_denied(self, span: Offsets) -> bool:
        return bool(self._denied) and bisect_right(self._starts, span[0]) - 1 in self._denied

    def is_wrapped(self, at: int) -> bool:
        """Says whether the line break just before `at` lies within a block."""
        place = bisect_right(self._blocks, (at - 1, len(self.text))) - 1
        return place >= 0 and at < self._blocks[place][1]

    def deny_next(self, at: int) -> bool:
        """Denies the mention at `at` and those joined to it by "or". Says whether there is one."""
        first = place = bisect_left(self._starts, at)
        while place < len(self._starts) and self._starts[place] == at:
            self._denied.add(place)
            joint = _OR.match(self.text, self._ends[place])
            at, place = joint.end() if joint else -1, place + 1
        return place > first

    def deny_previous(self, at: int) -> bool:
        """Denies the mention just before `at`, and says whether there is one."""
        place = bisect_right(self._ends, at) - 1
        if place < 0 or at - self._ends[place] > NARROW:
            return False
        for token in _TOKEN.finditer(self.text, self._ends[place], at):
            word = token[0].lower()
            if not (self.is_wrapped(token.end()) if word.isspace() else _is_link(word)):
                return False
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
                if self._ends_sentence(token):
                    break
                is_verb = word in _VERBS or word in ("been", "which", ",") or word.isspace()
                if in_verb and (is_verb or _is_link(word)):
                    at = start = token.start()
                    continue
                if word in _NEW_CLAUSE:
                    # In "she has asthma and fever is absent", the first verb has its own object.
                    joint = _JOINT.search(self.text, start, at) if word.isalpha() else None
                    start = joint.end() if joint else start
                    break
                if word == ":" or (word == "," and not is_list):
                    break
                is_list |= word in _JOINTS
            start, in_verb = token.start(), False
        self._deny_clause(start, at, is_subject=True)

    def deny_following(self, at: int) -> None:
        """Denies the rest of the clause, or the list of which the cue is the heading."""
        place = bisect_left(self._starts, at)
        if at < self._read_to or place == len(self._starts):
            return
        heading = _HEADING_END.match(self.text, at)
        if heading and heading.end() <= self._starts[place] and self._is_heading(heading):
            self._deny_list(heading.end())
        else:
            self._read_to = self._deny_clause(at, len(self.text))

    def _is_heading(self, end: re.Match[str]) -> bool:
        """Tells a heading without a colon from a sentence that is wrapped after its cue."""
        if self._deny_clause(*end.span(1)) < end.end(1):
            return False
        if end[2]:
            return True
        if end[1].lower().split()[-1:] not in ([], ["of"], ["for"], ["following"], ["any"]):
            return False
        before = self.text[max(end.start() - NARROW, 0) : end.start()]
        line = before.rpartition("\n")[2]
        is_alone = len(line) < NARROW and ". " not in line
        # A letter is no proof of a list, since the line may begin with "C. difficile".
        bullet = _BULLET.match(self.text, end.end())
        return is_alone or (bullet is not None and not bullet[0][0].isalpha())

    def _deny_list(self, at: int) -> None:
        """A list ends at a heading, or at a line that is not marked as its first is.

        One without bullets also ends at an empty line, and with the first sentence that ends.
        """
        text, first = self.text, at
        is_marked = bool(_BULLET.match(text, at))
        while line := _LINE.match(text, at):
            bullet = _BULLET.match(text, at)
            start = bullet.end() if bullet else at
            is_hanging = is_marked and text[at - 1] in " \t" and self.is_wrapped(at)
            if not (bool(bullet) == is_marked or is_hanging) or _NO_ITEM.match(text, start):
                return
            if not is_marked and at > first and self._is_statement(start, line.end(1)):
                return
            self._read_to = self._deny_clause(start, line.end(1))
            if not is_marked and (self._read_to < line.end(1) or line[2].count("\n") > 1):
                return
            at = line.end()

    def _is_statement(self, start: int, end: int) -> bool:
        return any(word.lower() in _VERBS for word in self.text[start:end].split())

    def _deny_clause(self, at: int, end: int, is_subject: bool = False) -> int:
        """Denies the mentions from `at` to the end of the clause, and returns where that is."""
        text, starts, clause = self.text, self._starts, _Clause(is_subject)
        place, limit = bisect_left(starts, at), at + REACH
        while token := _TOKEN.search(text, at, end):
            if place == len(starts) or token.start() > limit:
                break
            word, at = token[0].lower(), token.end()
            if starts[place] < at:
                word, at = "@", self._ends[place]
                if clause.ends_at_mention(text, at):
                    break
                if not clause.aside:
                    self._denied.add(place)
                clause.has_mention, clause.aside_has_mention = True, bool(clause.aside)
                place += 1
            elif word in _NOTABLE:
                if clause.ends_at_word(word, text, at):
                    break
            elif word in ("or", "nor"):
                clause.read_or()
            elif not word.isalnum() and self._ends_sentence(token):
                break
            if word in ("@", ","):
                limit = at + REACH
            if not word.isspace():
                clause.previous = word
        return token.start() if token else end

    def _ends_sentence(self, token: re.Match[str]) -> bool:
        """Segmenting is slow, so it is asked only about line breaks and doubtful full stops."""
        if token[0].isspace():
            return not self.is_wrapped(token.end())
        if token[0] != ".":
            return token[0] in "!?•"
        text, end = self.text, token.end()
        if not _ABBREVIATION.search(text, max(end - NARROW, 0), end):
            return True
        before = " ".join(text[max(end - NARROW, 0) : end].split())
        after = re.sub(r"\s", " ", text[end : end + NARROW])
        return any(stop == len(before) for _, stop in find_sentences(before + after))

    @cached_property
    def _blocks(self) -> list[Offsets]:
        return find_blocks(self.text)


def _is_link(word: str) -> bool:
    return word in _LINKS or (word.endswith("ly") and not word.endswith("aly"))
