"""Says which mentions an English text denies, as in "no fever" or "effusion is not seen".

A *cue* is a word such as "no" or "absent". Its neighbours say whether it denies what follows it,
what precedes it, or nothing, and `scopes.py` says how far that reaches. What is merely doubted
("cannot rule out", "r/o"), past or a relative's is not denied. What has resolved is.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from string import ascii_letters, digits

from ahocorasick_rs import BytesAhoCorasick

from keblm_ray.linking.scopes import Scopes, word_set
from keblm_ray.linking.segmentation import Offsets

NEAR = 80
"""The words that decide what a cue means are within this many characters of it."""


def _pattern(words: str) -> re.Pattern[str]:
    """A space stands for any white space, since a line may be wrapped anywhere."""
    return re.compile(words.replace(" ", r"\s++"), re.IGNORECASE)


_ADVERBS = r"(?:(?:(?!only|simply|merely)[a-z]++(?<=ly)|yet|ever|been|be|now|also|still|again) )*+"
_OBSERVED = (
    "seen|noted|found|observed|identified|detected|detectable|demonstrated|present|evident|apparent"
    "|visuali[sz]ed|visible|appreciated|elicited|heard|palpated|palpable|felt|reported|documented"
    "|encountered|suspected|shown|occur(?:red)?|recur(?:red)?|develop(?:ed)?|return(?:ed)?"
)
_NOT_HAVING = _pattern(
    rf" {_ADVERBS}(?:(?:appear|seem|thought|felt|found|known|noted|believed)\w*+ to (?:be\b)?)?"
    r"(?:ha(?:ve|ving|d|s)\b|(?:show|reveal|demonstrat|develop|experienc|exhibit|report|complain"
    r"|endors|notic|describ|display|manifest|suffer|detect|identif|observ|appreciat|suggest|indicat"
    r"|caus|induc|produc|provok|elicit|feel|represent|sustain|recall|disclos)\w*+|(?:note|noted|see"
    r"|seen|find|found|get|got|hear|felt|in|any|an?)\b|(?:associated|accompanied|complicated"
    r"|diagnosed|consistent|compatible|present\w*+|aware|admit) (?:with|by|of|to)\b|(?<=be))"
)
_NOT_OBSERVED = _pattern(rf" {_ADVERBS}(?:{_OBSERVED})\b(?!\s+(?:to|with|an?|any)\b)")
_TO_OBSERVE = _pattern(r" to (?:show|reveal|demonstrate|detect|identify|find|develop|disclose)\b")
_FILLER = _pattern(rf"\s*+{_ADVERBS}")
_IDIOM = _pattern(r" (?:doubt|question|matter|wonder|one|(?:less|more|fewer|later) than)\b|\.\s*\d")
_LONGER = _pattern(r" longer\b")
_FOR = _pattern(r" (?:for|of|from)\b|\s*+:")
_OUT = _pattern(r"[-\s]++out\b")
_OF = _pattern(r" (?:of|from)\b")
_HYPHEN = re.compile(r"[-\u2010\u2011\u2013]?\s*+")
_ANSWER_END = re.compile(r"[ \t]*+(?:[,;.|)]|$|(?:[\w/'-]++ ?){1,3}[:?]|(?<=\t))")
_LINE_END = re.compile(r"[ \t]*+[\r\n]")
_SIGN = re.compile(r"\( ?[-\u2212\u2013] ?\)")
_ENDS_IN_SIGN = re.compile(r"[^\r\n.;]{0,200}\( ?[-+\u2212\u2013] ?\) *(?:[\r\n.;]|$)")
_MINUS = re.compile(r"-(?<=[,; ]-)(?=[A-Za-z]{3})(?<![\r\n ] -)")
_PLUS = re.compile(r"(?<!\w)\+[A-Za-z]{3}")

_HEDGES = word_set(
    "not never cannot be being partially partly incompletely mostly largely nearly almost partial"
    " incomplete near until if unless whether once when false falsely no without nor"
)
"""These undo a cue that follows them: "not ruled out", "must be excluded", "partly resolved"."""
_ASIDES = word_set("been yet fully completely entirely definitely totally quite complete")
_COPULAS = word_set("is are was were has have had did does do remains remain remained")


def negated(text: str, spans: Sequence[Offsets]) -> list[bool]:
    """Says for each span whether the text denies it. Spans may overlap and be in any order.

    A cue within a span is part of a name, as in "absent reflexes", and denies nothing.
    """
    if not spans:
        return []
    # Each character becomes one byte, so offsets hold, but for the space in front.
    words = f" {text} ".encode("ascii", "replace").translate(_WORD_BYTES)
    cues = [
        (start, end - 2, _RULES[cue])
        for cue, start, end in _AUTOMATON.find_matches_as_indexes(words, overlapping=True)
    ]
    cues += [(*sign.span(), _sign) for sign in _SIGN.finditer(text)]
    if "+" in text:
        cues += [(*sign.span(), _minus) for sign in _MINUS.finditer(text)]
    if not cues:
        return [False] * len(spans)
    cues.sort(key=lambda cue: cue[0])
    scopes = Scopes(text, spans)
    for start, end, rule in cues:
        if not scopes.is_in_span(start, end):
            rule(scopes, start, end)
    return [scopes.is_denied(span) for span in spans]


def _before(text: str, start: int) -> str:
    return text[max(start - NEAR, 0) : start]


def _is_hedged(text: str, start: int) -> bool:
    words = _before(text, start).lower().split()
    last = next((word for word in reversed(words) if word not in _ASIDES), "")
    return last.rstrip("-") in _HEDGES or last.endswith(("n't", "n\u2019t"))


def _answers(scopes: Scopes, start: int, end: int) -> bool:
    """Denies the question, and says so, if the cue is the answer in a form: "Fever: no"."""
    before = _before(scopes.text, start)
    question = before.rstrip(" \t:?=|-\u2013\u2014")
    separator = before[len(question) :]
    if separator in ("", " ") or not question or question[-1] in "\r\n":
        return False
    line_end = _LINE_END.match(scopes.text, end)
    is_wrapped = line_end and separator.strip() and scopes.is_wrapped(line_end.end())
    if is_wrapped or not (line_end or _ANSWER_END.match(scopes.text, end)):
        return False
    scopes.deny_subject(start - len(separator))
    return True


def _no(scopes: Scopes, start: int, end: int) -> None:
    text = scopes.text
    if longer := _LONGER.match(text, end):
        _not(scopes, start, longer.end())
    elif not (
        _answers(scopes, start, end) or _IDIOM.match(text, end) or text[end : end + 1] == "-"
    ):
        scopes.deny_following(end)


def _without(scopes: Scopes, start: int, end: int) -> None:
    before = _before(scopes.text, start).lower().split()[-2:]
    is_open = before in (["with", "or"], ["with", "and"], ["w/", "or"]) or before[-1:] == ["not"]
    if not (is_open or _IDIOM.match(scopes.text, end)):
        scopes.deny_following(end)


def _denies(scopes: Scopes, start: int, end: int) -> None:
    if _answers(scopes, start, end) or _is_hedged(scopes.text, start):
        return
    if _follows_copula(scopes.text, start, "is are was were been") or _ends(scopes.text, end):
        scopes.deny_subject(start)
    else:
        scopes.deny_following(end)


def _not(scopes: Scopes, start: int, end: int) -> None:
    """Only verbs of having and finding deny: "did not reduce seizures" does not."""
    text = scopes.text
    having, observed = _NOT_HAVING.match(text, end), _NOT_OBSERVED.match(text, end)
    is_passive = _follows_copula(text, start, "is are was were")
    if observed and (not having or is_passive or _ends(text, observed.end())):
        scopes.deny_subject(len(_before(text, start).rstrip(" \t:-")) + max(start - NEAR, 0))
    elif having:
        scopes.deny_following(having.end())
    elif filler := _FILLER.match(text, end):
        scopes.deny_next(filler.end())


def _contraction(scopes: Scopes, start: int, end: int) -> None:
    if scopes.text[max(start - 2, 0) : start].lower() in ("n'", "n\u2019"):
        _not(scopes, start - 2, end)


def _never(scopes: Scopes, start: int, end: int) -> None:
    if not _answers(scopes, start, end):
        _not(scopes, start, end)


def _none(scopes: Scopes, start: int, end: int) -> None:
    if _answers(scopes, start, end):
        return
    if having := _NONE_HAD.match(scopes.text, end):
        scopes.deny_following(having.end())
    elif _ends(scopes.text, end):
        scopes.deny_previous(start)


_NONE_HAD = _pattern(
    r"(?: of(?: [\w-]++){1,4}?)? (?:had|has|have|showed|developed|experienced|reported|exhibited)\b"
    r"| of the following"
)


def _failed(scopes: Scopes, start: int, end: int) -> None:
    if verb := _TO_OBSERVE.match(scopes.text, end):
        scopes.deny_following(verb.end())


def _absence(scopes: Scopes, start: int, end: int) -> None:
    before = _before(scopes.text, start).lower().split()[-2:]
    is_open = before in (["presence", "or"], ["presence", "and"])
    if (of := _OF.match(scopes.text, end)) and not (is_open or _is_hedged(scopes.text, start)):
        scopes.deny_following(of.end())


def _free(scopes: Scopes, start: int, end: int) -> None:
    if _is_hedged(scopes.text, start):
        return
    if _OF.match(scopes.text, end) and scopes.text[start - 1 : start] != "-":
        _absence(scopes, start, end)
    else:
        scopes.deny_previous(start)


def _absent(scopes: Scopes, start: int, end: int) -> None:
    """Reads an adjective or a participle, which may stand on either side of what it denies."""
    text = scopes.text
    if _is_hedged(text, start) or _answers(scopes, start, end):
        return
    if _follows_copula(text, start):
        scopes.deny_subject(start)
    elif not scopes.deny_previous(start) and _opens_phrase(text, start):
        _non(scopes, start, end)


def _negative(scopes: Scopes, start: int, end: int) -> None:
    if not (preposition := _FOR.match(scopes.text, end)):
        _absent(scopes, start, end)
    elif not _is_hedged(scopes.text, start):
        scopes.deny_following(end if preposition[0].endswith(":") else preposition.end())


def _ve(scopes: Scopes, start: int, end: int) -> None:
    if scopes.text[start - 1 : start] in ("-", "\u2212", "\u2013"):
        _negative(scopes, start - 1, end)


def _ruled(scopes: Scopes, start: int, end: int) -> None:
    if not (out := _OUT.match(scopes.text, end)) or _is_hedged(scopes.text, start):
        return
    if _FOR.match(scopes.text, out.end()) or _ends(scopes.text, out.end()):
        _negative(scopes, start, out.end())
    elif _follows_copula(scopes.text, start, "is are was were been"):
        scopes.deny_subject(start)
    elif not scopes.deny_previous(start):
        scopes.deny_following(out.end())


def _non(scopes: Scopes, start: int, end: int) -> None:
    if gap := _HYPHEN.match(scopes.text, end):
        scopes.deny_next(gap.end())


def _sign(scopes: Scopes, start: int, end: int) -> None:
    """Reads "(-) fever (+) cough" and "fever (-) cough (+)"."""
    text = scopes.text
    if _answers(scopes, start, end) or text[end : end + 1] == "-":
        return
    is_suffix = text[start - 1 : start].isalnum() or _ends(text, end)
    if is_suffix or (not _opens_phrase(text, start) and _ENDS_IN_SIGN.match(text, end)):
        scopes.deny_previous(start, is_list=False)
    else:
        scopes.deny_following(end)


def _minus(scopes: Scopes, start: int, end: int) -> None:
    """A bare hyphen is a minus only on a line that has a plus: "+cough, -fever"."""
    before, after = _before(scopes.text, start), scopes.text[end : end + NEAR]
    if _PLUS.search(before.rpartition("\n")[2] + "-" + after.partition("\n")[0]):
        scopes.deny_next(end)


def _follows_copula(text: str, start: int, copulas: str = "") -> bool:
    words = _before(text, start).lower().split()
    wanted = copulas.split() or _COPULAS
    for word in reversed(words):
        if word in wanted:
            return True
        if not (word.endswith("ly") or word in ("been", "now", "also", "all", "both", "since")):
            break
    return False


_ENDS = _pattern(r"[ \t]*+(?:[,;.)|]|$)|\s*+(?:by|on|in|at|after|during|with|and|but)\b")


def _ends(text: str, end: int) -> bool:
    """Says whether the cue has no object."""
    return bool(_ENDS.match(text, end))


def _opens_phrase(text: str, start: int) -> bool:
    """Tells "a negative Babinski sign" from "gram-negative sepsis"."""
    before = _before(text, start)
    last = "".join(before.lower().split()[-1:])
    if before.endswith("-") and last != "-":
        return False
    is_first = not last[-1:].isalnum() or before.rstrip(" \t").endswith(("\n", "\r"))
    return is_first or last in ("a", "and", "with", "now", "shows", "showed")


_Rule = Callable[[Scopes, int, int], None]
_CUES: dict[_Rule, Iterable[str]] = {
    _no: ["no", "nil", "neither", "nor"],
    _without: ["without", "w o", "sans"],
    _denies: ["deny", "denies", "denied", "denying"],
    _not: ["not", "doesnt", "didnt", "dont"],
    _contraction: ["t"],
    _never: ["never"],
    _none: ["none"],
    _failed: ["fail", "fails", "failed"],
    _absence: ["absence", "lack", "devoid", "resolution"],
    _free: ["free"],
    _absent: ["absent", "resolved", "excluded", "gone", "disappeared", "subsided", "undetectable"],
    _negative: ["negative", "negatives", "neg"],
    _ve: ["ve"],
    _ruled: ["ruled", "rules"],
    _non: ["non"],
}
_RULES = [rule for rule, cues in _CUES.items() for _ in cues]
_AUTOMATON = BytesAhoCorasick([f" {cue} ".encode() for cues in _CUES.values() for cue in cues])
_WORD_BYTES = bytes(
    ord(chr(code).lower() if chr(code) in ascii_letters + digits else " ") for code in range(256)
)
