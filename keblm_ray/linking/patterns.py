"""Lists the sequences of stems that a text may have for each name of a dictionary."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

import pyarrow as pa

from keblm_ray.linking.dictionary import NAMES_AT_ONCE, Dictionary
from keblm_ray.linking.stems import bases_in, stem_of

CODE_BYTES = 3
"""A stem's number takes this many bytes, which is enough for 16 million stems."""
MAX_WORDS, MAX_WORDS_TO_REORDER = 16, 4
"""Longer names do not occur in running text, and would only fill the automaton."""
PATTERNS = pa.schema({"codes": pa.binary(), "names": pa.list_(pa.int32())})
STEMS = pa.schema({"stem": pa.string()})

_COMMON_WORDS = """
    a about all an and any are as at be but by can do for from had has he her his i if in is it
    may no none nor not of on or other per she so some than that then this to up was we who will
    with yes
    abnormality anomaly complication condition defect diagnosis disease disorder event finding
    deficiency illness injury lesion observation problem procedure sign state status symptom
    syndrome
    adult child female male man patient person woman
    absent abnormal affected borderline excluded healthy included negative normal positive present
    unaffected unknown unspecified
    acute chronic common constant episodic frequent intermittent mild moderate occasional profound
    progressive prolonged rare recurrence recurrent refractory relapse severe stable subacute
    transient
    anterior axial bilateral central diffuse distal focal generalized lateral left localized lower
    medial multifocal peripheral posterior proximal right unilateral upper
    diurnal dull fluctuating intensity migratory nocturnal obligate periodic sharp
    apical circumscribed perineal periumbilical reticular
    familial hereditary inheritance inherited nonprogressive sporadic
    age course duration emergency frequency history onset pattern position quality severity type
"""
COMMON_WORDS = frozenset(bases_in(_COMMON_WORDS))
"""Vocabularies have these as names, for their roots and qualifiers. Alone, they name no finding."""
_HEADING = re.compile(
    r"(?i)(?:(?:past|family|medical|medication|personal|social|surgical) )+history"
    r"|signs and symptoms|\w+ed (?:by|with)"
)
"""Vocabularies also have the headings of notes, and qualifiers such as "triggered by"."""
_HEADING_ACRONYMS = frozenset({"HPI", "PMH", "PSH"})
_TAG = re.compile(
    r",? +(?:NOS|[Uu]nspecified|(?i:not otherwise specified))$|, (?i:included|formerly)$"
    r"|^\[[DMVX]\]| \((?:disorder|disease|finding|procedure|situation|event|substance|product"
    r"|organism|diagnosis|morphologic abnormality|body structure|observable entity|qualifier value"
    r"|clinical drug)\)$"
)
_BRACKETS = frozenset("()[]")

Stems = tuple[str, ...]


class Patterns(NamedTuple):
    """Holds two Arrow tables, with the schemas `STEMS` and `PATTERNS`.

    A pattern has the codes of its stems end to end, and the rows of the names that it may mean.
    """

    stems: pa.Table
    patterns: pa.Table

    @classmethod
    def of(cls, dictionary: Dictionary) -> Self:
        codes: dict[str, bytes] = defaultdict(lambda: code_of(len(codes)))
        chunks = []
        for start in range(0, len(dictionary.names), NAMES_AT_ONCE):
            names = dictionary.names["name"][start : start + NAMES_AT_ONCE].to_pylist()
            rows = [
                (b"".join(map(codes.__getitem__, stems)), row)
                for row, name in enumerate(names, start)
                for stems in _forms(name)
            ]
            patterns, owners = zip(*rows, strict=True) if rows else ((), ())
            chunks.append((pa.array(patterns, pa.binary()), pa.array(owners, pa.int32())))
        table = pa.table([*map(pa.chunked_array, zip(*chunks, strict=True))], ["codes", "names"])
        grouped = table.group_by("codes", use_threads=False).aggregate([("names", "list")])
        grouped = grouped.sort_by("codes")  # The automaton is then built three times as fast.
        columns = [grouped["codes"], grouped["names_list"]]
        return cls(pa.table([list(codes)], STEMS), pa.table(columns, schema=PATTERNS))

    def codes(self) -> dict[str, bytes]:
        return {stem: code_of(row) for row, stem in enumerate(self.stems["stem"].to_pylist())}


def code_of(row: int) -> bytes:
    """Returns the code of the stem in this row. All zeros are left for words of no name."""
    return (row + 1).to_bytes(CODE_BYTES)


def as_in_text(name: str) -> str:
    """Returns a name without what only a vocabulary writes, such as "(disorder)" or ", NOS"."""
    return _TAG.sub("", html.unescape(name)).strip() or name


def is_no_finding(name: str) -> bool:
    """Says whether a name is only a common word, a qualifier or a heading."""
    words = {base for base in bases_in(name) if base[0].isalnum()}
    if len(words) == 1 and name.isupper() and len(name) <= 3:
        return name in _HEADING_ACRONYMS  # Any other may be a finding, as ALL is a leukemia.
    return (words <= COMMON_WORDS and len(words - {"and"}) < 2) or bool(_HEADING.fullmatch(name))


def _forms(name: str) -> set[Stems]:
    bases = bases_in(written := as_in_text(name))
    is_long = len(bases) > MAX_WORDS and sum(base[0].isalnum() for base in bases) > MAX_WORDS
    if is_long or not any(map(str.isalpha, written)):
        return set()
    if len(bases) == 1 and is_no_finding(written):  # `Meanings` refuses the longer ones.
        return set()
    stems = tuple(map(stem_of, bases))
    bare = stems if _BRACKETS.isdisjoint(stems) else tuple(s for s in stems if s not in _BRACKETS)
    orders = list(_uninverted(bare)) if "," in bare else [bare]
    return {stems, *orders, *chain(*map(_with_or_without_of, orders[:2]))} - {()}


def _uninverted(stems: Stems) -> Iterator[Stems]:
    """Yields the orders in which a text may have "Anemia, Hemolytic, Congenital"."""
    parts: list[list[str]] = [[]]
    for stem in stems:
        parts.append([]) if stem == "," else parts[-1].append(stem)
    head, first, *others = parts
    for order in (parts, parts[::-1], [first, *others, head], [first, head, *others]):
        yield tuple(chain(*order))


def _with_or_without_of(stems: Stems) -> Iterable[Stems]:
    """Turns "cancer of breast" into "breast cancer", and the other way round."""
    if stems.count("of") == 1:
        at = stems.index("of")
        head, rest = stems[:at], stems[at + 1 :]
        return rest + head, head + rest, head[:-1] + rest + head[-1:]
    if "of" not in stems and 1 < len(stems) <= MAX_WORDS_TO_REORDER:
        return (stems[-1], "of", *stems[:-1]), (stems[0], "of", *stems[1:])
    return ()
