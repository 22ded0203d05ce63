"""Ontologies in the OBO format. Obsolete terms are left out, and imports are not fetched."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.files import line_error
from keblm_ray.sources.obo_syntax import Stanza, read_stanzas
from keblm_ray.sources.tables import PREFERRED, SYNONYM, RawRows
from keblm_ray.store import Location

Scope = Literal["EXACT", "NARROW", "BROAD", "RELATED"]
Scopes = Annotated[
    list[Annotated[Scope, BeforeValidator(lambda scope: str(scope).upper())]],
    AfterValidator(lambda scopes: sorted(set(scopes))),
]
_LICENCE = re.compile(r'\S*[:/]license\s+"?((?<=")[^"]+|\S+)')


class Obo(Source):
    tables = ("concepts", "names", "descriptions", "triples", "documents")
    file_names = r".*\.obo"

    format: Literal["obo"] = "obo"
    namespace: Name = "obo"
    scopes: Scopes = Field(default=["EXACT"])
    """The synonyms that count as names: any of `EXACT`, `NARROW`, `BROAD` and `RELATED`."""

    def stated_terms(self) -> str | None:
        """OBO Foundry's ontologies give a licence in their header."""
        found = []
        for [file] in self.inputs():
            with suppress(InputError):  # Such a file is one that `skip_bad_files` left out.
                values = (each.text() for each in next(read_stanzas(file)).all("property_value"))
                found += [match[1] for value in values if (match := _LICENCE.match(value))]
        return self.licence or ", ".join(dict.fromkeys(found)) or None

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        header, *stanzas = read_stanzas(file)  # Whole: a stanza may refer to any later one.
        terms = _by_id(file, stanzas, "term")
        if not terms:
            raise InputError(f"{file} has no [Term] stanza. Is it an OBO file?")
        relations = _by_id(file, stanzas, "typedef")
        obsolete = {id for id, term in terms.items() if term.first("is_obsolete").lower() == "true"}

        rows.tally.records += len(terms)
        for id, term in terms.items():
            if id in obsolete:
                rows.tally.drop("obsolete term")
                continue
            if not (name := term.first("name")):
                rows.tally.drop("term without a name")
                continue

            rows.add("names", id, name, PREFERRED)
            if type := term.first("namespace") or header.first("default-namespace"):
                rows.add("types", id, type)
            for synonym, scope in _synonyms(term):
                if scope not in self.scopes:
                    rows.tally.drop(f"{scope} synonym")
                else:
                    rows.add_text("names", id, synonym, SYNONYM)
            for clause in term.all("def"):
                rows.add_text("descriptions", id, clause.quoted()[0])
            for clause in term.all("comment"):
                rows.add_text("documents", id, clause.text())
            for relation, tail in _links(term, relations):
                if tail in obsolete:
                    rows.tally.drop("link to an obsolete term")
                else:
                    rows.add("triples", id, relation, tail)

    def _alternative_ids_in(self, file: Location) -> Iterator[tuple[str, str]]:
        """The ids of terms that were merged into another, or made obsolete in favour of one."""
        for term in (stanza for stanza in read_stanzas(file) if stanza.kind == "term"):
            id = term.first("id")
            yield from ((id, clause.text()) for clause in term.all("alt_id"))
            if len(term.all("replaced_by")) == 1:
                yield term.first("replaced_by"), id


def _by_id(file: Location, stanzas: list[Stanza], kind: str) -> dict[str, Stanza]:
    """The stanzas of one kind. Those with the same id describe one thing, and are merged."""
    merged: dict[str, Stanza] = {}
    for stanza in stanzas:
        if stanza.kind != kind:
            continue
        if len(stanza.all("id")) != 1 or not (id := stanza.first("id")):
            raise line_error(file, stanza.line, "a stanza needs exactly one id")
        first = merged.setdefault(id, stanza)
        if first is not stanza:
            for tag, clauses in stanza.clauses.items():
                first.clauses.setdefault(tag, []).extend(clauses)
    return merged


def _synonyms(term: Stanza) -> Iterator[tuple[str, str]]:
    """Each synonym and its scope, which is RELATED where the file gives none."""
    scopes = get_args(Scope)
    for clause in term.all("synonym"):
        synonym, rest = clause.quoted()
        rest = rest.upper()
        yield synonym, next((scope for scope in scopes if rest.startswith(scope)), "RELATED")
    for scope in scopes:  # As OBO 1.0 wrote them.
        for clause in term.all(f"{scope.lower()}_synonym"):
            yield clause.quoted()[0], scope


def _links(term: Stanza, relations: dict[str, Stanza]) -> Iterator[tuple[str, str]]:
    """Each relation in words, and the id that it points to."""
    for clause in term.all("is_a"):
        words = clause.text().split()
        if len(words) != 1:
            raise clause.error("expected `is_a: ID`")
        yield "is a", words[0]
    for clause in term.all("relationship"):
        words = clause.text().split()
        if len(words) != 2:
            raise clause.error("expected `relationship: RELATION ID`")
        relation, tail = words
        name = relations[relation].first("name") if relation in relations else ""
        yield (name or relation).replace("_", " "), tail
