"""Says whether two names have the same words, or opposite ones. An encoder finds both alike."""

import re

from keblm_ray.linking.normalization import normalize_name

_ENDING = re.compile(r"(?<=[a-z]{3})(?:es|s|e)$")
_ORDERED = re.compile(
    r"\b(?:to|from|with|without|no|non|not|after|before|in|on|by|over|induced|causing|ratio)\b"
)
"""With one of these the order matters, as in "left to right shunt"."""
_OPPOSITES = [
    (re.compile(rf"\b(?:{first})\b"), re.compile(rf"\b(?:{second})\b"))
    for first, second in [
        (r"hyper\w*|high|increased|elevated|raised", r"hypo\w*|low|decreased|reduced"),
        (r"macro\w+", r"micro\w+"),
        (r"tachy\w+", r"brady\w+"),
        (r"intra\w+|internal", r"extra\w+|external"),
        ("left", "right"),
        ("upper|superior", "lower|inferior"),
        ("anterior", "posterior"),
        ("proximal", "distal"),
        ("unilateral", "bilateral"),
        ("with", "without"),
        ("acute", "chronic"),
        ("benign", "malignant"),
        ("primary", "secondary"),
        ("dominant", "recessive"),
        ("systolic", "diastolic"),
        ("open", "closed"),
        ("males?", "females?"),
        ("agonists?", "antagonists?"),
    ]
]
_LETTER = re.compile("[a-z]")
_NEGATION = re.compile(r"\b(?:no |not |non ?)")


def have_same_words(first: str, second: str) -> bool:
    """Says whether two names, as written, differ only in plurals, spaces or a harmless order.

    One run of words may move, as in "cancer of the lung". Two that change places, as in "liver
    metastasis of lung cancer", say something else, unless commas invert the name.
    """
    texts = normalize_name(first), normalize_name(second)
    ours, theirs = map(_stems, texts)
    if "".join(ours) == "".join(theirs):
        return True
    if sorted(ours) != sorted(theirs):
        return False
    if "/" in first or _ORDERED.search(texts[0]) or sum(word[0].isdigit() for word in ours) > 1:
        return False
    return any(
        _is_one_move(one, other)
        for one in (ours, _uninverted(first))
        for other in (theirs, _uninverted(second))
    )


def are_opposites(first: str, second: str) -> bool:
    """Says whether two normalized names exclude each other, as "left ear" and "right ear" do."""
    for poles in _OPPOSITES:
        ours, theirs = ([bool(pole.search(text)) for pole in poles] for text in (first, second))
        if ours[0] != ours[1] and ours == theirs[::-1]:
            return True
    words, others = set(first.split()), set(second.split())
    if words - others and others - words and all(map(_LETTER.fullmatch, words ^ others)):
        return True  # It is as in "hemophilia A" and "hemophilia B".
    (one, denials), (other, other_denials) = (_NEGATION.subn("", text) for text in (first, second))
    return denials != other_denials and sorted(_stems(one)) == sorted(_stems(other))


def _stems(text: str) -> list[str]:
    """Gives "arteries" the stem of "artery", but not "endoscope" that of "endoscopy"."""
    words = (word for word in text.split() if word not in ("of", "the"))
    return [_ENDING.sub("", re.sub("ies$", "y", word)) for word in words]


def _uninverted(name: str) -> list[str]:
    """Reads "Leukemia, Myeloid, Acute" from its end."""
    return _stems(normalize_name(" ".join(reversed(name.split(", ")))))


def _is_one_move(ours: list[str], theirs: list[str]) -> bool:
    """Says whether the part in which the lists differ is the same list, begun at another place."""
    places = [n for n, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]]
    part = slice(places[0], places[-1] + 1) if places else slice(0)
    return f" {' '.join(ours[part])} " in f" {' '.join(theirs[part] * 2)} "
