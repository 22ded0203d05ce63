"""Reads the terms of OBO 1.2 and 1.4 files, which are stanzas of `tag: value` lines.

We parse them ourselves because neither maintained parser reads what is published. fastobo 0.14
refuses a whole release of the Disease Ontology over a space in a cross-reference, and obonet 1.3
leaves quotes and escapes in place and cuts a quoted definition at " !". The tests compare us with
fastobo on valid files.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from keblm_ray.errors import InputError
from keblm_ray.sources.ontologies.terms import (
    COMPLEX_LINK,
    IS_A,
    SYNONYM_SCOPES,
    Entry,
    Header,
    Label,
    Link,
    Synonym,
    Term,
)
from keblm_ray.sources.reading.files import MAX_LINE, InputFile

_LICENCE = re.compile(r'\S*[:/]license\s+"?((?<=")[^"]+|\S+)')
_IDSPACE = re.compile(r"(\S+) (\S+)")
_SYNONYM_TYPE = re.compile(r'(\S+)\s+"(.*)"\s*(\w*)')
_COMPLEX_LINK = re.compile(
    r'[{,]\s*(gci_\w+\s*=|(max)?cardinality\s*=\s*"?0\b|all_only\s*=\s*"?true)', re.IGNORECASE
)
_TO_QUOTE = re.compile(r'(?:[^"\\]|\\.)*+"')
_WORDS = r'(?:\s*+[^\s"\[]++){0,%d}'
_SOURCES = r'\s*+(?:\[(?:[^\]"\\]|\\.|"(?:[^"\\]|\\.)*+")*+\]\s*+)?(?:[{!]|$)'
_AFTER_QUOTED = [re.compile(_WORDS % words + _SOURCES) for words in range(3)]
_SLOPPY_SOURCES = [re.compile(_WORDS % words + r"\s*+\[") for words in range(3)]
# A "!" starts a comment only after a space: real names and comments leave others unescaped.
_BEFORE_COMMENT = re.compile(r"(?:[^\\!]|\\.?|(?<=\S)!)*+")
_MODIFIERS = re.compile(r'\s\{[\w:./#%~-]++\s*+=(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}\s*+(?:!.*)?$')
_SPECIAL = re.compile(r"[\\!{]")
_STANZA = re.compile(r"\[(\w+)\]\s*(?:!.*)?")
_NEW_CLAUSE = re.compile(rf"[a-z_]+: |{_STANZA.pattern}$")
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True, slots=True)
class Clause:
    """Holds the value of one `tag: value` line, and where it stands."""

    file: InputFile
    line: int
    value: str

    def text(self) -> str:
        """Returns an unquoted value, without its trailing `{modifiers}` and `! comment`."""
        if not _SPECIAL.search(self.value):
            return " ".join(self.value.split())
        match = _BEFORE_COMMENT.match(_MODIFIERS.sub("", self.value))
        assert match
        return _unescape(match[0].rstrip())

    def quoted(self, words: int) -> tuple[str, str]:
        """Returns the quoted text that the value starts with, and the rest.

        Inner quotation marks are often not escaped. The closing one is that which is followed by
        at most `words` words, and then by the list of sources or by nothing.
        """
        ends = list(islice(self._quotation_marks(), 100)) if self.value.startswith('"') else []
        rests = _AFTER_QUOTED[words], _SLOPPY_SOURCES[words]
        closing = (end for rest in rests for end in ends if rest.match(self.value, end))
        if (end := next(closing, ends[0] if len(ends) == 1 else None)) is None:
            raise self.error(r"expected text between two quotation marks, with \" for any within")
        return _unescape(self.value[1 : end - 1]), self.value[end:].strip()

    def _quotation_marks(self) -> Iterator[int]:
        """Yields where each mark after the first ends, unless it is escaped."""
        end = 1
        while found := _TO_QUOTE.match(self.value, end):
            end = found.end()
            yield end

    def error(self, problem: str) -> InputError:
        return self.file.line_error(self.line, problem)


@dataclass
class Stanza:
    kind: str
    """The kind is `header`, `term`, `typedef` or `instance`."""
    line: int
    clauses: dict[str, list[Clause]] = field(default_factory=dict)

    def all(self, tag: str) -> list[Clause]:
        return self.clauses.get(tag, [])

    def texts(self, tag: str) -> list[str]:
        return [clause.text() for clause in self.all(tag)]

    def first(self, tag: str) -> str:
        """Returns the text of the tag's first clause, or an empty string."""
        return self.clauses[tag][0].text() if tag in self.clauses else ""


def read_obo(file: InputFile) -> Iterator[Entry]:
    stanzas = _read_stanzas(file)
    header, scopes = next(stanzas), dict[str, str]()
    licences = map(_LICENCE.match, header.texts("property_value"))
    yield Header([found[1] for found in licences if found])
    for clause in header.all("synonymtypedef"):
        if found := _SYNONYM_TYPE.match(clause.text()):
            yield Label(found[1], found[2])
            scopes[found[1]] = found[3].upper()
    default_type = header.first("default-namespace")
    idspaces = {
        found[1]: found[2] for found in map(_IDSPACE.match, header.texts("idspace")) if found
    }
    for stanza in stanzas:
        if stanza.kind not in ("term", "typedef"):
            continue
        if len(stanza.all("id")) != 1 or not (id := stanza.first("id")):
            raise file.line_error(stanza.line, "a stanza needs exactly one id")
        if stanza.kind == "term":
            term, (prefix, _, local) = _term(id, stanza, default_type, scopes), id.partition(":")
            term.iri = idspaces[prefix] + local if prefix in idspaces else ""
            yield term
        elif name := stanza.first("name"):  # `part_of` refers to `BFO:0000050`.
            yield from (Label(alias, name) for alias in [id, *map(_xref, stanza.all("xref"))])


def _term(id: str, stanza: Stanza, default_type: str, scopes: dict[str, str]) -> Term:
    term = Term(
        id,
        names=stanza.texts("name"),
        types=stanza.texts("namespace"),
        default_type=default_type,
        synonyms=[_synonym(clause, scopes) for clause in stanza.all("synonym")],
        definitions=[clause.quoted(words=0)[0] for clause in stanza.all("def")],
        comments=stanza.texts("comment"),
        alternative_ids=stanza.texts("alt_id"),
        xrefs=list(map(_xref, stanza.all("xref") + stanza.all("xref_analog"))),
        replaced_by=stanza.texts("replaced_by"),
        is_obsolete=stanza.first("is_obsolete").lower() == "true",
    )
    for scope in SYNONYM_SCOPES:  # As OBO 1.0 wrote them.
        clauses = stanza.all(f"{scope.lower()}_synonym")
        term.synonyms += [Synonym(clause.quoted(words=2)[0], scope) for clause in clauses]
    for tag, before, expected in ("is_a", [IS_A], "ID"), ("relationship", [], "RELATION ID"):
        for clause in stanza.all(tag):
            words = before + clause.text().split()
            if len(words) != 2:
                raise clause.error(f"expected `{tag}: {expected}`")
            if _COMPLEX_LINK.search(clause.value):
                term.left_out.append(COMPLEX_LINK)
            else:
                term.links.append(Link(*words))
    return term


def _synonym(clause: Clause, scopes: dict[str, str]) -> Synonym:
    """Parses a synonym. Without a scope, it has that of its type, or else RELATED."""
    text, rest = clause.quoted(words=2)
    words = re.split(r"[\[{!]", rest, maxsplit=1)[0].split()
    scope = words.pop(0).upper() if words and words[0].upper() in SYNONYM_SCOPES else ""
    type = words[0] if words else ""
    return Synonym(text, scope or scopes.get(type) or "RELATED", type)


def _xref(clause: Clause) -> str:
    """Returns a cross-reference without the description that may follow its id."""
    return clause.text().partition(' "')[0]


def _read_stanzas(file: InputFile) -> Iterator[Stanza]:
    """Yields the header, then each stanza."""
    stanza = Stanza("header", 1)
    for number, line in _whole_lines(file):
        if not line or line.startswith("!"):
            continue
        if opening := _STANZA.fullmatch(line):
            yield stanza
            stanza = Stanza(opening[1].lower(), number)
            continue
        tag, colon, value = line.partition(":")
        if colon:
            clause = Clause(file, number, value.strip())
            stanza.clauses.setdefault(tag.strip().lower(), []).append(clause)
        elif stanza.kind != "header":  # Above the first stanza, it may be a title.
            raise file.line_error(number, "expected `tag: value`, or a line such as `[Term]`")
    yield stanza


def _whole_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    """Joins a line that ends in a backslash to the next, unless that plainly starts a clause."""
    first, parts, length = 0, list[str](), 0
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if parts and _NEW_CLAUSE.match(line) and not _is_in_quotes(parts[0]):
            yield first, " ".join(parts) + "\\"
            parts, length = [], 0
        if line.endswith("\\") and (len(line) - len(line.rstrip("\\"))) % 2 and line[0] != "!":
            first, length = first if parts else number, length + len(line)
            parts.append(line[:-1])
            if length > MAX_LINE:
                raise file.line_error(first, f"longer than {MAX_LINE:,} characters")
        elif parts:
            yield first, " ".join([*parts, line])
            parts, length = [], 0
        else:
            yield number, line
    if parts:
        yield first, " ".join(parts)


def _is_in_quotes(line: str) -> bool:
    return _ESCAPE.sub("", line).count('"') % 2 == 1


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda match: " " if match[1] in "ntW" else match[1], text)
    return " ".join(plain.split())
