"""Says which mentions an English text denies, as in "no fever" or "effusion is not seen".

A *cue* is a word such as "no" or "absent". Its neighbours say whether it denies what follows it,
what precedes it, or nothing, and `scopes.py` says how far that reaches. What is merely doubted
("cannot rule out", "r/o"), past or a relative's is not denied. What has resolved is.
"""

import re
from collections.abc import Callable, Sequence
from string import ascii_letters, digits

from ahocorasick_rs import BytesAhoCorasick

from keblm_ray.linking.scopes import Scopes, phrase, word_set
from keblm_ray.linking.segmentation import NARROW, Offsets

NEAR = 80
"""The words that decide what a cue means are within this many characters of it."""

_ADVERBS = (
    r"(?:(?:(?!only|simply|merely|necessarily)[a-z]++(?<=ly)|yet|ever|been|be|now|also|again) )*+"
)
_HAVING = phrase(
    rf" {_ADVERBS}(?:(?:appear|seem|thought|felt|found|known|noted|believed)\w*+ to\b(?: be\b)?"
    r"|(?:ha(?:ve|ving|d|s)|noted?|seen?|find|found|get|got|hear|felt|in|any|an?|running)\b"
    r"|(?:show|reveal|demonstrat|develop|experienc|exhibit|report|complain|endors|notic|describ"
    r"|display|manifest|suffer|detect|identif|observ|appreciat|suggest|indicat|caus|induc|produc"
    r"|provok|elicit|feel|represent|sustain|recall|disclos)\w*+"
    r"|(?:associated|accompanied|complicated|bothered|troubled|diagnosed|consistent|compatible"
    r"|typical|present\w*+|aware|admit) (?:with|by|of|to|for)\b"
    r"|(?:give|support) an? (?:history|diagnosis)\b"
    r"|(?:think|believe) (?:that )?(?:s?he|there|this|the patient)\b)"
)
"""After "not", only verbs of having and finding deny: "did not reduce seizures" does not."""
_OBSERVED = phrase(
    rf" {_ADVERBS}(?:seen|noted|found|observed|identified|detected|detectable|demonstrated|present"
    r"|evident|apparent|visuali[sz]ed|visible|appreciated|elicited|heard|palpated|palpable|felt"
    r"|reported|documented|encountered|suspected|shown|(?:oc|re)cur(?:red)?|develop(?:ed)?"
    r"|return(?:ed)?)\b(?! (?:to|with|an?|any)\b)"
)
_ADJECTIVE = phrase(rf"\s*+{_ADVERBS}(?!(?:\w++[-\s]){{1,3}}free\b)(\w++ n?or )?")
_MODIFIER = phrase(r" (?:[a-z]++(?<=al|ic) )?")
_HYPHEN = phrase(r"[-\u2010\u2011\u2013]?\s*+")
_TO_OBSERVE = phrase(r" to (?:show|reveal|demonstrate|detect|identify|find|develop|disclose)\b")
_NONE_HAD = phrase(
    r"(?: of(?: [\w-]++){1,4}?)? (?:had|has|have|showed|developed|experienced|reported|exhibited)\b"
    r"| of the following"
)
_IDIOM = phrase(
    r" (?:doubt|question|matter|wonder|(?:less|more|fewer|later) than)\b|\.\s*+\d|-\w"
    r"| (?:synth|donor|inhibitor|production|release)"
)
"""The last line is for NO, which is also nitric oxide."""
_SPACE = phrase(" ")
_LONGER = phrase(r" longer\b")
_FOR = phrase(r" (?:for|of|includes?|as far as)\b|(?=\s*+:)")
_OF = phrase(r" (?:of|from)\b")
_OUT = phrase(r"[-\s]++out\b")
_NO_OBJECT = phrase(r"\s*+(?:[,;.)|]|$|(?:by|on|in|at|after|during|with|and|but)\b)")
_ANSWER_END = re.compile(
    r"[ \t]*+(?:[,;.|)]|$|(?<=\t)|[\w/'-]++[:?]"
    r"|(?:(?<=  )|(?=[A-Z][a-z]))[\w/'-]++(?: [\w/'-]++){1,3}[:?])"
)
"""Matches what may follow an answer in a form: a stop, a column or the next question."""
_SEPARATORS = " \t:?=|-\u2013\u2014"
_LINE_END = re.compile(r"[ \t]*+(?:[\r\n]\s*+|$)")
_SIGN = re.compile(r"\( ?[-\u2212\u2013] ?\)")
_ENDS_IN_SIGN = re.compile(r"[^\r\n.;]{0,200}\( ?[-+\u2212\u2013] ?\) *+(?:[\r\n.;]|$)")
_MINUS = re.compile(r"-(?<=[\w,;:] -)(?=[A-Za-z]{3})")
_PLUS = re.compile(r"(?<!\w)\+[A-Za-z]{3}")

_HEDGES = word_set(
    "not never cannot be being partially partly incompletely mostly largely nearly almost until if"
    " unless whether once when false falsely no without nor"
)
"""These undo a cue that follows them: "not ruled out", "must be excluded", "partly resolved"."""
_INTENSIFIERS = word_set("been yet fully completely entirely definitely totally quite complete")
_BE = word_set("is are was were been remains remain remained")
_BEFORE_RESOLUTION = word_set("complete full total interval spontaneous with shows showed been had")
_BEFORE_NOUN = word_set("a and with now shows showed")


def negated(text: str, spans: Sequence[Offsets]) -> list[bool]:
    """Says for each span whether the text denies it. Spans may overlap and be in any order.

    A cue within a span is part of a name, as in "absent reflexes", and denies nothing.
    """
    if not spans:
        return []
    # Each character becomes one byte, so that offsets hold, but for the space in front.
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
    scopes = Scopes(text, spans)
    for start, end, rule in sorted(cues, key=lambda cue: cue[0]):
        if not scopes.is_in_span(start, end):
            rule(scopes, start, end)
    return [scopes.is_denied(span) for span in spans]


def _before(text: str, start: int) -> str:
    return text[max(start - NEAR, 0) : start]


def _last_words(text: str, start: int, count: int = 1) -> str:
    return " ".join(_before(text, start).lower().split()[-count:])


def _is_hedged(text: str, start: int) -> bool:
    words = _before(text, start).lower().split()
    if text[start - 1 : start] == "-":
        words = words[:-1]
    last = next((word for word in reversed(words) if word not in _INTENSIFIERS), "")
    return last in _HEDGES or last.endswith(("n't", "n\u2019t"))


def _follows_be(text: str, start: int) -> bool:
    for word in reversed(_before(text, start).lower().split()):
        if not (word.endswith("ly") or word in ("now", "also", "all", "both", "since")):
            return word in _BE
    return False


def _opens_phrase(scopes: Scopes, start: int) -> bool:
    """Tells "a negative Babinski sign" from "gram-negative sepsis"."""
    before, last = _before(scopes.text, start), _last_words(scopes.text, start)
    if before.endswith("-") and last != "-":
        return False
    if not last[-1:].isalnum() or last in _BEFORE_NOUN:
        return True
    return before.rstrip(" \t").endswith(("\n", "\r")) and not scopes.is_wrapped(start)


def _ends_block(scopes: Scopes, end: int) -> bool:
    line_end = _LINE_END.match(scopes.text, end)
    return line_end is not None and not scopes.is_wrapped(line_end.end())


def _answers(scopes: Scopes, start: int, end: int) -> bool:
    """Denies the question, and says so, if the cue is the answer in a form: "Fever: no"."""
    before = _before(scopes.text, start)
    question = before.rstrip(_SEPARATORS)
    separator = before[len(question) :]
    if separator in ("", " ", "-") or not question or question[-1] in "\r\n":
        return False
    if _LINE_END.match(scopes.text, end):
        is_answer = "\t" in separator or _ends_block(scopes, end)
    else:
        is_answer = bool(_ANSWER_END.match(scopes.text, end))
    if is_answer:
        scopes.deny_subject(start - len(separator))
    return is_answer


def _no(scopes: Scopes, start: int, end: int) -> None:
    before = _before(scopes.text, start)
    if longer := _LONGER.match(scopes.text, end):
        _not(scopes, start, longer.end())
    elif len(before.rpartition("\n")[2]) < NARROW and _ends_block(scopes, end):
        # A table that is pasted from a form may have each cell on a line of its own.
        scopes.deny_subject(start - len(before) + len(before.rstrip(_SEPARATORS + "\r\n")))
    elif not (_answers(scopes, start, end) or _IDIOM.match(scopes.text, end)):
        scopes.deny_following(end)


def _without(scopes: Scopes, start: int, end: int) -> None:
    last = _last_words(scopes.text, start, 2)
    is_open = last in ("with or", "with and", "w/ or") or last.endswith(" not")
    if not (is_open or _IDIOM.match(scopes.text, end)):
        scopes.deny_following(end)


def _denies(scopes: Scopes, start: int, end: int) -> None:
    if _answers(scopes, start, end) or _is_hedged(scopes.text, start):
        return
    if _NO_OBJECT.match(scopes.text, end):
        scopes.deny_subject(start)
    elif not (_ends_block(scopes, end) and scopes.deny_previous(start)):
        scopes.deny_following(end)


def _not(scopes: Scopes, start: int, end: int) -> None:
    text = scopes.text
    having, observed = _HAVING.match(text, end), _OBSERVED.match(text, end)
    if _answers(scopes, start, observed.end() if observed else end):
        return
    if observed and (
        not having or _NO_OBJECT.match(text, observed.end()) or _follows_be(text, start)
    ):
        scopes.deny_subject(start)
    elif having:
        scopes.deny_following(having.end())
    elif adjective := _ADJECTIVE.match(text, end):
        scopes.deny_next(adjective.start(1) if adjective[1] else adjective.end())
        if _follows_be(text, start):
            scopes.deny_next(adjective.end())


def _contraction(scopes: Scopes, start: int, end: int) -> None:
    if scopes.text[max(start - 2, 0) : start].lower() in ("n'", "n\u2019"):
        _not(scopes, start - 2, end)


def _none(scopes: Scopes, start: int, end: int) -> None:
    if _answers(scopes, start, end):
        return
    if having := _NONE_HAD.match(scopes.text, end):
        scopes.deny_following(having.end())
    elif _NO_OBJECT.match(scopes.text, end):
        scopes.deny_previous(start)


def _failed(scopes: Scopes, start: int, end: int) -> None:
    if verb := _TO_OBSERVE.match(scopes.text, end):
        scopes.deny_following(verb.end())


def _absence(scopes: Scopes, start: int, end: int) -> None:
    text = scopes.text
    is_open = _last_words(text, start, 2) in ("presence or", "presence and")
    if (of := _OF.match(text, end)) and not (is_open or _is_hedged(text, start)):
        scopes.deny_following(of.end())


def _resolution(scopes: Scopes, start: int, end: int) -> None:
    is_partial = _last_words(scopes.text, start, 2).startswith(("near", "almost"))
    if _last_words(scopes.text, start) in _BEFORE_RESOLUTION and not is_partial:
        _absence(scopes, start, end)


def _free(scopes: Scopes, start: int, end: int) -> None:
    if _OF.match(scopes.text, end) and scopes.text[start - 1 : start] != "-":
        _absence(scopes, start, end)
    elif not _is_hedged(scopes.text, start):
        scopes.deny_previous(start)


def _absent(scopes: Scopes, start: int, end: int) -> None:
    """Reads an adjective, which may stand on either side of what it denies."""
    text = scopes.text
    if _is_hedged(text, start) or _answers(scopes, start, end):
        return
    if _follows_be(text, start):
        scopes.deny_subject(start)
    elif not scopes.deny_previous(start) and _opens_phrase(scopes, start):
        # The mention may come after an adjective, as in "negative abdominal pain".
        for gap in _HYPHEN.match(text, end), _MODIFIER.match(text, end):
            if gap and not _ends_block(scopes, end):
                scopes.deny_next(gap.end())


def _resolved(scopes: Scopes, start: int, end: int) -> None:
    text = scopes.text
    if _is_hedged(text, start) or _answers(scopes, start, end):
        return
    gap = _SPACE.match(text, end)
    if not gap or _ends_block(scopes, end) or not scopes.deny_next(gap.end()):
        scopes.deny_subject(start)


def _negative(scopes: Scopes, start: int, end: int) -> None:
    if not (preposition := _FOR.match(scopes.text, end)):
        _absent(scopes, start, end)
    elif not _is_hedged(scopes.text, start):
        scopes.deny_following(preposition.end())


def _ve(scopes: Scopes, start: int, end: int) -> None:
    if scopes.text[start - 1 : start] in ("-", "\u2212", "\u2013"):
        _negative(scopes, start - 1, end)


def _ruled(scopes: Scopes, start: int, end: int) -> None:
    text = scopes.text
    if not (out := _OUT.match(text, end)) or _is_hedged(text, start):
        return
    if _FOR.match(text, out.end()):
        _negative(scopes, start, out.end())
    elif _NO_OBJECT.match(text, out.end()) or _follows_be(text, start):
        _resolved(scopes, start, out.end())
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
    is_inner = not _opens_phrase(scopes, start)
    is_last = _NO_OBJECT.match(text, end) or _LINE_END.match(text, end)
    if is_last or (is_inner and (text[start - 1].isalnum() or _ENDS_IN_SIGN.match(text, end))):
        scopes.deny_previous(start)
    else:
        scopes.deny_following(end)


def _minus(scopes: Scopes, start: int, end: int) -> None:
    """A bare hyphen is a minus only on a line that has a plus: "+cough, -fever"."""
    before, after = _before(scopes.text, start), scopes.text[end : end + NEAR]
    if _PLUS.search(before.rpartition("\n")[2] + after.partition("\n")[0]):
        scopes.deny_next(end)


_CUES: dict[Callable[[Scopes, int, int], None], list[str]] = {
    _no: ["no", "nil", "neither", "nor"],
    _without: ["without", "w o", "sans"],
    _denies: ["deny", "denies", "denied", "denying"],
    _not: ["not", "never", "doesnt", "didnt", "dont"],
    _contraction: ["t"],
    _none: ["none"],
    _failed: ["fail", "fails", "failed"],
    _absence: ["absence", "lack", "devoid"],
    _resolution: ["resolution"],
    _free: ["free"],
    _absent: ["absent", "undetectable", "gone"],
    _resolved: ["resolved", "excluded", "disappeared", "subsided"],
    _negative: ["negative", "negatives", "neg"],
    _ve: ["ve"],
    _ruled: ["ruled", "rules"],
    _non: ["non"],
}
"""Cues are found in lower case, with a space for each character but a letter or a digit."""
_RULES = [rule for rule, cues in _CUES.items() for _ in cues]
_AUTOMATON = BytesAhoCorasick([f" {cue} ".encode() for cues in _CUES.values() for cue in cues])
_WORD_BYTES = bytes(
    ord(chr(code).lower() if chr(code) in ascii_letters + digits else " ") for code in range(256)
)
