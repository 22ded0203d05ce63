"""The syntax of OBO 1.2 and 1.4 files: stanzas of `tag: value` lines.

We parse it ourselves because neither maintained parser reads what is published. fastobo 0.14
refuses a whole release of the Disease Ontology over a space in a cross-reference, and obonet 1.3
leaves quotes and escapes in place and cuts a quoted definition at " !". The tests compare us with
fastobo on valid files.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from keblm_ray.errors import InputError
from keblm_ray.sources.files import line_error, read_lines
from keblm_ray.store import Location

_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"(.*)')
# A "!" starts a comment only after a space: real names and comments leave others unescaped.
_BEFORE_COMMENT = re.compile(r"(?:[^\\!]|\\.?|(?<=\S)!)*+")
_MODIFIERS = re.compile(r'\s\{[\w:.-]++\s*+=(?:[^{}"]|"(?:[^"\\]|\\.)*+")*+\}\s*+(?:!.*)?$')
_STANZA = re.compile(r"\[(\w+)\]\s*(?:!.*)?")
_ESCAPE = re.compile(r"\\(.)")
_ESCAPED = {"n": " ", "t": " ", "W": " "}


@dataclass(frozen=True, slots=True)
class Clause:
    """The value of one `tag: value` line, and where it stands."""

    file: Location
    line: int
    value: str

    def text(self) -> str:
        """An unquoted value, without its trailing `{modifiers}` and `! comment`."""
        match = _BEFORE_COMMENT.match(_MODIFIERS.sub("", self.value))
        assert match
        return _unescape(match[0].rstrip())

    def quoted(self) -> tuple[str, str]:
        """The quoted text that the value starts with, and the rest."""
        if not (match := _QUOTED.match(self.value)):
            raise self.error("expected text between two quotation marks")
        return _unescape(match[1]), match[2].strip()

    def error(self, problem: str) -> InputError:
        return line_error(self.file, self.line, problem)


@dataclass
class Stanza:
    kind: str
    """`header`, `term`, `typedef` or `instance`."""
    line: int
    clauses: dict[str, list[Clause]] = field(default_factory=dict)

    def all(self, tag: str) -> list[Clause]:
        return self.clauses.get(tag, [])

    def first(self, tag: str) -> str:
        """The text of the tag's first clause, or an empty string."""
        return self.clauses[tag][0].text() if tag in self.clauses else ""


def read_stanzas(file: Location) -> Iterator[Stanza]:
    """Yield the header, then each stanza."""
    stanza = Stanza("header", 1)
    for number, line in enumerate(map(str.strip, read_lines(file)), start=1):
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
            raise line_error(file, number, "expected `tag: value`, or a line such as `[Term]`")
    yield stanza


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), text)
    return " ".join(plain.split())
