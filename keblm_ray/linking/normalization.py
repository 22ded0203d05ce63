"""Gives mentions and names one spelling, for the encoder, the trigrams and the test of equality.

It keeps what changes the meaning: "0.5 mg", "2-5 mg", "her 2+", "bmi >= 30", "5 mg/kg". It drops
what does not, so that "Stage IV" is "stage 4" and "TNFα" is "tnf alpha". It is in lower case, and
`acronyms.py` says where the case matters.
"""

import re
import unicodedata

import regex

SPELLING = 3
"""Raise it, with the linker's `VERSION`, when a spelling or its quantities change."""
MAX_ACRONYM = 6
UNITS = {
    "g": "gm gms gram grams gramme grammes",
    "kg": "kgs kilogram kilograms",
    "mg": "mgs milligram milligrams",
    "mcg": "mcgs ug microgram micrograms",
    "ng": "nanogram nanograms",
    "pg": "picogram picograms",
    "l": "liter liters litre litres",
    "dl": "deciliter deciliters decilitre decilitres",
    "ml": "cc mls milliliter milliliters millilitre millilitres",
    "ul": "mcl microliter microliters microlitre microlitres",
    "mol": "",
    "mmol": "millimole millimoles",
    "umol": "mcmol micromol micromole micromoles",
    "nmol": "nanomole nanomoles",
    "pmol": "picomole picomoles",
    "meq": "milliequivalent milliequivalents",
    "unit": "u units unt",
    "iu": "",
    "miu": "",
    "uiu": "mciu",
    "m": "meter meters metre metres",
    "cm": "centimeter centimeters centimetre centimetres",
    "mm": "millimeter millimeters millimetre millimetres",
    "um": "mcm micron microns micrometer micrometers micrometre micrometres",
    "nm": "nanometer nanometers nanometre nanometres",
    "mmhg": "",
    "mci": "millicurie millicuries",
    "uci": "microcurie microcuries",
    "lb": "lbs pound pounds",
    "minute": "min mins minutes",
    "hour": "hr hrs hours",
    "day": "days",
    "week": "wk wks weeks",
    "month": "months",
    "year": "yr yrs years",
}
"""Lists each unit as we spell it, with its other spellings."""
CARDINALS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
ORDINALS = (  # noqa: SIM905
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
).split()
_ONES = "", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"
ROMAN = {"x" * (n // 10) + _ONES[n % 10]: n for n in range(1, 30)}
_UNIT_OF = {form: unit for unit, forms in UNITS.items() for form in (unit, *forms.split())}
_UNIT_FORMS = frozenset(_UNIT_OF)

# Characters
_GREEK = (  # noqa: SIM905
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho sigma "
    "sigma tau upsilon phi chi psi omega"
).split()
_GREEK_NAMES = {chr(ord("α") + place): name for place, name in enumerate(_GREEK)}
_GREEK_LETTERS = re.compile(r"(?<![ά-ώ])[α-ω]{1,2}(?![ά-ώ])")
"""A longer run is a Greek word."""
_MICROGRAM = re.compile(r"μg\b")
_MICRO = re.compile(r"μ(?=(?:l|m|mol|iu|u|ci|eq|kat|s|v)\b)")
_SHARP_S = re.compile(r"(?<![^\W\d])ß")
"""German keyboards offer it for beta, and no word starts with it."""
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}®™©]")
_EXPONENT = re.compile(r"(?<=\d)(?=⁻?[⁰¹²³⁴-⁹])")
_FRACTION = re.compile(r"(?=[¼-¾⅐-⅞])")
_DECIMAL_DOT = re.compile(r"(?<=\d)·(?=\d)")
_PLAIN = str.maketrans(
    dict(zip("áàâäçéèêëíìîïóòôöúùûü", "aaaaceeeeiiiioooouuuu", strict=True))
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u02bc\u2032", "'")
    | {
        "\u2014": "--",
        "\u2044": "/",
        "\u2215": "/",
        "\u2236": ":",
        "∆": " delta ",
        "æ": "ae",
        "œ": "oe",
    }
    | {"≥": ">=", "⩾": ">=", "≧": ">=", "≤": "<=", "⩽": "<=", "≦": "<=", "×": " x "}
)
"""English writes these accents or not, as in "Ménière". Other accents stay."""
_MOLAR = re.compile(r"(?<=\d)\s*([mμunp])M\b")
"""Only the case tells 5 mM from 5 mm."""

# Words
_POSSESSIVE = re.compile(r"(?<=[^\W\d])['`]s\b|(?<=n)'(?=t\b)")
_INITIALS = re.compile(r"(?<![\w.])(?:[a-z]\.)+[a-z]\b\.?(?!\w)")
_NUMERAL = rf"(?:{'|'.join(sorted(ROMAN, key=len, reverse=True))})"
_NUMERALS = frozenset(numeral + letter for numeral in ROMAN for letter in ("", *"abcde"))
_CLEAR_NUMERAL = re.compile(
    r"\b(?:x{0,2}v?iii?(?=(?:[a-e]\d?)?\b)|(?:x[xi]?v|x[xv]i|xi?x(?<!xx)|xxi[vx]|xxvi|ix)\b)"
    r"|(?<=[\w,][ -])(?:vi|xi)\b(?![ -](?:antigen|polysaccharide|capsular))"
)
_NUMBERED = (
    "(?:sub)?(?:type|class|group)(?:e?s)?|(?:stage|grade|phase|level|zone|degree|tier|nerve)s?"
    "|(?<!complement )factors?|category|complex|collagen|cn|nyha|figo|killip|mallampati|harris|fort"
    "|chiari|dsm|apache|angiotensin|bipolar|htlv|mhc|mps|gsd|hsan|hmsn|eds|ckd|peptidase|dpp"
    r"|\w+(?:idosis|genosis)"
)
"""After these words, "I", "IV", "V" and "X" are numbers."""
_NO_NUMBER = r"(?![ -]?(?:linked|rays?|chromosom\w*|fluids?|drugs?|antibiotics?|contrast)\b)"
_ONE_NUMERAL = rf"{_NUMERAL}(?:[a-e]\d?)?\b{_NO_NUMBER}"
_NUMERALS_AFTER_WORD = re.compile(
    rf"\b((?:{_NUMBERED})[\s:(-]+)"
    rf"({_ONE_NUMERAL}(?:(?:\s*[-/,&]\s*|,?\s+(?:and|or|to)\s+){_ONE_NUMERAL})*)"
)
_NUMERAL_OF_DISEASE = re.compile(
    r"(?:(?:(?<=uria)|(?<=syndrome)|(?<=disease)|(?<=deficiency)|(?<=diabetes)),? (?:iv|i|v)"
    r"|(?<=[a-z]{3}ase) [iv])(?=$|[,)]| (?:deficiency|disease|syndrome))"
)
"""These words only show a number at the end of a phrase, and "alteplase IV" is a route."""
_NUMERAL_RANGE = re.compile(rf"\b{_NUMERAL}(?:[-/]{_NUMERAL})+\b")
_NUMERAL_ITSELF = re.compile(rf"\b{_NUMERAL}(?=(?:[a-e]\d?)?\b)")
_CARDINAL = re.compile(rf"\b((?:type|stage|grade|class|factor|phase)[ -])({'|'.join(CARDINALS)})\b")
_ORDINAL = re.compile(r"(?<![\w.])(1[0-2]|[1-9])(?:st|nd|rd|th)\b")

# Numbers and units
_UNIT = rf"(?:{'|'.join(sorted(_UNIT_OF, key=len, reverse=True))})(?![a-z])"
_THOUSANDS = re.compile(r"(?<![\w.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})? 000)(?!,?\d)")
_DECIMAL_COMMA = re.compile(rf"(?<![\w.,])(\d+),(?=\d+(?:-\d+(?:,\d+)?)?\s*(?:%|{_UNIT}))")
_LEADING_POINT = re.compile(r"(?<![\w.)])\.(?=\d)")
_TRAILING_ZEROS = re.compile(r"(?<![\w.])(\d+)(?:\.00?|(\.\d*[1-9])0+)(?!\.?\d)")
"""It leaves "1.000", which is a thousand in much of Europe."""
_BETWEEN_NUMBERS = re.compile(r"(\d)(?: ([-/:]|to) ?|([-/]) )(?=\d)")
_POWER = re.compile(r"10\*(?=-?\d)")
_PERCENT = re.compile(r"(?<![a-z])(?:per ?cent|pct)\b")
_UNITS = re.compile(
    rf"(?:(?<=\d)[\s-]?|\b(?={_UNIT}(?: ?/ ?| per )(?:[\d.]+ ?)?(?:{_UNIT}|h\b)))"
    rf"{_UNIT}(?:(?: ?/ ?| per )(?:[\d.]+ ?)?(?:{_UNIT}|[hd]\b))*"
)
_UNIT_PARTS = re.compile(r"[a-z]+|[\d.]+|/")
_AFTER_SLASH = _UNIT_OF | {"per": "/", "h": "hour", "d": "day"}
_UNIT_SLASH = "\uff0f"
"""NFKC leaves no such character in a text, so it can mark the slashes that stay."""

# Signs
_LOOSE_HYPHEN = re.compile(r"-(?:\W|$|ve\b)")
_MINUS_SIGN = re.compile(
    r"(?<=\w)-(?=$|[/)])"
    # Before a space, it is a dash after a long word or a prefix, and a range between numbers.
    r"|(?:(?<=\w)(?<![a-z]{5})|(?<=receptor)|(?<=antigen)|(?<=alpha))"
    r"(?<!\bpre)(?<!\bper)(?<!\bnon)(?<!\bpost)(?<!\banti)-(?!(?<=\d-) \d|(?<=[a-z]{4}-)\n)"
    r"(?![\w(\['-]|\n(?:\d|pos|neg|cell|linked|ray|like)|,? (?:and|or|to) \w+-\w)"
    r"|(?:(?<=\d)|(?<=\b\w)|(?<=\b\w\w)|(?<=\b\w{3})) -(?=$|[/,)])|\s?\(-\)|\s?-ve\b"
)
_PLUS_AS_AND = re.compile(
    r"(?<=[a-z]{6})(?<!receptor)(?<!antigen)(?<!culture) ?\+ ?(?=[a-z]{6})(?<!\w\+ )"
)
"""It joins the parts of "amoxicillin + clavulanate"."""
_PLUS_SIGN = re.compile(r"\s?(?:\((\++)\)|(\+)ve\b|(\++)(?!\d))")
_MINUS = "\u2212"
"""It marks the hyphens that are signs, since `_PLAIN` has left none in the text."""
_TOKEN = (
    r"(?:(?:\d+(?:(?:[-./:^]|\^-)\d+)*(?:(?:st|nd|rd|th)\b)?|[\p{L}\p{M}]+)"
    rf"(?:{_UNIT_SLASH}[\d.]*[a-z]*)*[+{_MINUS}]*)"
    rf"|(?<![\w)\]-])-\d+(?:\.\d+)?|(?<=[a-z]{{2}})\.\d+(?= (?:{'|'.join(UNITS)})\b)"
    rf"|[+{_MINUS}]+|[<>]=?|%|#(?! ?\d)"
)
_WORDS_AND_SIGNS = regex.compile(_TOKEN + r"|[\p{N}\p{S}--\p{ASCII}]", regex.VERSION1)
_WITH_PUNCTUATION = regex.compile(_TOKEN + r"|\S")
_SYMBOLS = {"+/-": "±", "(+-)": "±", "=>": ">=", "=<": "<=", ">/=": ">=", "</=": "<=", "&": " and "}
_SYMBOL = re.compile("|".join(map(re.escape, _SYMBOLS)))

_ONLY_WORDS = re.compile(r"[a-z ,]*+(?:(?<=[a-z])-(?!ve\b)[a-z][a-z ,]*+)*+")
_HYPHENS_AND_COMMAS = str.maketrans("-,", "  ")
_DIGIT, _LETTERS = re.compile(r"\d"), re.compile("[a-z]+")
_CONJUNCTION = re.compile(r",?\s+(?:and\s*/\s*or|and|or)\s+|,\s+|\s*/\s*", re.IGNORECASE)
_NO_LIST = re.compile(
    rf"(?<![a-z]){_UNIT} ?/ ?(?:[\d.]+ ?)?{_UNIT}|(?<!\S)[\d.]+ ?/ ?\d|(?:\+|\w-)/\w+[+-](?!\w)"
    r"|than or equal|\d ?[a-z%]*,? or (?:more|less|greater|over|under|above|below|older|younger)\b"
)
"""The slashes of "5 mg/kg", "120/80" and "ER+/PR-" join no conjuncts, nor does "2 cm or more"."""
_PERCENT_WORDS = frozenset({"percent", "per", "pct"})
_TELLING_WORDS = _NUMERALS | _PERCENT_WORDS | {*CARDINALS}


def normalize(text: str, strip_punctuation: bool) -> str:
    """Returns the one spelling of a text: its words, numbers and signs, with single spaces."""
    spelt = visible(text)
    spelt = (_MOLAR.sub(r" \1mol/l", spelt) if "M" in spelt else spelt).lower()
    spelt = spelt if spelt.isascii() else _plain_characters(spelt)
    if strip_punctuation and _ONLY_WORDS.fullmatch(spelt):  # Most names need nothing more.
        words = spelt.translate(_HYPHENS_AND_COMMAS).split()
        if words and _TELLING_WORDS.isdisjoint(words):
            return " ".join(words)
    spelt = _one_form_of_words(_marked_signs(spelt))
    present = set(_LETTERS.findall(spelt))  # Each pattern runs only if one of its words is here.
    spelt = _one_form_of_quantities(_arabic_numerals(spelt, present), present)
    tokens = (_WORDS_AND_SIGNS if strip_punctuation else _WITH_PUNCTUATION).findall(spelt)
    joined = " ".join(tokens).replace(_MINUS, "-").replace(_UNIT_SLASH, "/")
    return joined or " ".join(text.lower().split())


def normalize_name(text: str) -> str:
    """Normalizes a name as the linker does by default. Training spells names in the same way."""
    return normalize(text, strip_punctuation=True)


def is_acronym(text: str) -> bool:
    """Says whether the text is written as one short acronym, such as "MS", "T2DM" or "C.O.P.D."."""
    letters = short_word(text)
    return sum(map(str.isupper, letters)) > 1


def short_word(text: str) -> str:
    """Returns the letters and digits of a text that is short enough for an acronym, or else ""."""
    letters = "".join(filter(str.isalnum, visible(text))) if len(text.split()) == 1 else ""
    return letters if sum(map(str.isalpha, letters)) <= MAX_ACRONYM else ""


def visible(text: str) -> str:
    """Returns the characters as a reader sees them, whichever code points were used for them."""
    if text.isascii():
        return text
    # NFKC alone would make 103 of "10³", eleven halves of "1½", and a space of an acute accent.
    text = _FRACTION.sub(" ", _EXPONENT.sub("^", _INVISIBLE.sub("", text)))
    return unicodedata.normalize("NFKC", text.replace("\u00b4", "'"))


def split_composite(mention: str) -> tuple[str, ...]:
    """Splits "sporadic breast, skin and lung cancers" into three, of which the first is sporadic.

    Only conjuncts that share their last words are split: "cleft lip and palate" stays whole.
    """
    *conjuncts, last = _CONJUNCTION.split(mention)
    modifier, _, head = last.partition(" ")
    is_list = re.search(r"\s(and|or)[\s/]|/", mention, re.IGNORECASE)  # Commas alone invert a name.
    if not (conjuncts and all(conjuncts) and modifier and head and is_list):
        return (mention,)
    if _NO_LIST.search(visible(mention).lower().replace("μ", "u")):
        return (mention,)
    return (*(text if text.endswith(head) else f"{text} {head}" for text in conjuncts), last)


def _plain_characters(text: str) -> str:
    """Returns a lower-case text in ASCII, wherever that says the same."""
    text = _MICRO.sub("u", _MICROGRAM.sub("mcg", text))
    text = _GREEK_LETTERS.sub(_greek_names, _SHARP_S.sub("β", text))
    return _DECIMAL_DOT.sub(".", text).translate(_PLAIN)


def _greek_names(found: re.Match[str]) -> str:
    """Parts the names from any letters beside them, but not from the sign of "ERα+"."""
    text, (start, end) = found.string, found.span()
    before, after = (
        " " * beside.isalpha() for beside in (text[start - 1 : start], text[end : end + 1])
    )
    return before + " ".join(_GREEK_NAMES[letter] for letter in found[0]) + after


def _marked_signs(text: str) -> str:
    """Joins each sign to its word. A hyphen is no sign in "pre- and post-op" or "beta-blocker"."""
    if "  " in text or not text.isprintable():
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    text = _SYMBOL.sub(lambda found: _SYMBOLS[found[0]], text)
    if _LOOSE_HYPHEN.search(text):
        text = _MINUS_SIGN.sub(f"{_MINUS} ", text)
    if "+" in text:
        text = _PLUS_SIGN.sub(r"\1\2\3 ", _PLUS_AS_AND.sub(" and ", text))
    return " ".join(text.split())


def _one_form_of_words(text: str) -> str:
    if "'" in text or "`" in text:
        text = _POSSESSIVE.sub("", text)
    if "." in text:
        text = _INITIALS.sub(lambda found: found[0].replace(".", "") + " ", text)
    return text


def _arabic_numerals(text: str, words: set[str]) -> str:
    """Rewrites the numbers, and leaves "IV fluids", "X-linked" and "troponin I" as they are."""
    if not words.isdisjoint(CARDINALS):
        text = _CARDINAL.sub(lambda found: f"{found[1]}{CARDINALS.index(found[2]) + 1}", text)
    if words.isdisjoint(_NUMERALS):
        return text
    text = _NUMERALS_AFTER_WORD.sub(lambda found: found[1] + _as_digits(found[2]), text)
    text = _NUMERAL_OF_DISEASE.sub(lambda found: _as_digits(found[0]), text)
    text = _NUMERAL_RANGE.sub(_range_as_digits, text)
    return _CLEAR_NUMERAL.sub(lambda found: str(ROMAN[found[0]]), text)


def _as_digits(numerals: str) -> str:
    return _NUMERAL_ITSELF.sub(lambda found: str(ROMAN[found[0]]), numerals)


def _range_as_digits(found: re.Match[str]) -> str:
    """One clear numeral shows that all of "III/IV" are numerals, unlike those of "I/V"."""
    return _as_digits(found[0]) if _CLEAR_NUMERAL.search(found[0]) else found[0]


def _one_form_of_quantities(text: str, words: set[str]) -> str:
    if not words.isdisjoint(_PERCENT_WORDS):
        text = _PERCENT.sub("%", text)
    has_units = not words.isdisjoint(_UNIT_FORMS)
    if _DIGIT.search(text):
        if not words.isdisjoint(("st", "nd", "rd", "th")):
            text = _ORDINAL.sub(lambda found: ORDINALS[int(found[1]) - 1], text)
        if "," in text or " 000" in text:
            text = _THOUSANDS.sub(lambda found: re.sub("[, ]", "", found[0]), text)
            text = _DECIMAL_COMMA.sub(r"\1.", text) if has_units or "%" in text else text
        if "." in text:
            text = _TRAILING_ZEROS.sub(r"\1\2", _LEADING_POINT.sub("0.", text))
        text = _POWER.sub("10^", _BETWEEN_NUMBERS.sub(_joined_numbers, text))
    return _UNITS.sub(_spelt_units, text) if has_units else text


def _joined_numbers(found: re.Match[str]) -> str:
    return found[1] + (found[2] or found[3]).replace("to", "-")


def _spelt_units(found: re.Match[str]) -> str:
    parts = (_AFTER_SLASH.get(part, part) for part in _UNIT_PARTS.findall(found[0]))
    return " " + "".join(parts).replace("/", _UNIT_SLASH)
