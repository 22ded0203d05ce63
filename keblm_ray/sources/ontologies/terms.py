"""What an ontology says, in whichever form it is written."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

IS_A = "is_a"


class Synonym(NamedTuple):
    text: str
    scope: str
    type: str = ""


class Link(NamedTuple):
    relation: str
    """Its id."""
    tail: str


@dataclass
class Term:
    """All that one place in the file says of it."""

    id: str
    names: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    default_type: str = ""
    synonyms: list[Synonym] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    restrictions: list[str] = field(default_factory=list)
    """Further links, each by the id of a `Restriction` elsewhere in the file."""
    alternative_ids: list[str] = field(default_factory=list)
    xrefs: list[str] = field(default_factory=list)
    replaced_by: list[str] = field(default_factory=list)
    is_obsolete: bool = False
    is_class: bool = True
    """OWL may describe a thing in one place, and say in another what it is."""
    is_described: bool = True
    """An imported class is only declared."""
    left_out: list[str] = field(default_factory=list)
    """A reason for each statement that has no place here."""

    def merge(self, later: "Term") -> None:
        for each in fields(self):
            own, other = getattr(self, each.name), getattr(later, each.name)
            setattr(self, each.name, own + other if isinstance(own, list) else own or other)


class Label(NamedTuple):
    """Of a relation, or of a type of synonym."""

    id: str
    name: str


class Restriction(NamedTuple):
    id: str
    link: Link


class TypedSynonym(NamedTuple):
    """OWL gives a synonym's type apart from its term."""

    term: str
    text: str
    type: str


class Header(NamedTuple):
    licences: list[str]


Entry = Term | Label | Restriction | TypedSynonym | Header

NOT_OF_ALL = "link that is conditional, negated or part of a longer expression"
