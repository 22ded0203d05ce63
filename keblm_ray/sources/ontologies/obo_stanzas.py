"""The terms of an ontology in the OBO format."""

import re
from collections.abc import Iterator

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.ontologies.obo_syntax import Clause, Stanza, read_stanzas
from keblm_ray.sources.ontologies.terms import (
    IS_A,
    NOT_OF_ALL,
    Entry,
    Header,
    Label,
    Link,
    Synonym,
    Term,
)

SCOPES = ("EXACT", "NARROW", "BROAD", "RELATED")
_LICENCE = re.compile(r'\S*[:/]license\s+"?((?<=")[^"]+|\S+)')
_SYNONYM_TYPE = re.compile(r'(\S+)\s+"(.*)"\s*(\w*)')
_NOT_OF_ALL = re.compile(
    r'[{,]\s*(gci_\w+\s*=|(max)?cardinality\s*=\s*"?0\b|all_only\s*=\s*"?true)', re.IGNORECASE
)


def entries(file: InputFile) -> Iterator[Entry]:
    stanzas = read_stanzas(file)
    header, scopes = next(stanzas), dict[str, str]()
    licences = map(_LICENCE.match, header.texts("property_value"))
    yield Header([found[1] for found in licences if found])
    for clause in header.all("synonymtypedef"):
        if found := _SYNONYM_TYPE.match(clause.text()):
            yield Label(found[1], found[2])
            scopes[found[1]] = found[3].upper()
    default_type = header.first("default-namespace")
    for stanza in stanzas:
        if stanza.kind not in ("term", "typedef"):
            continue
        if len(stanza.all("id")) != 1 or not (id := stanza.first("id")):
            raise file.line_error(stanza.line, "a stanza needs exactly one id")
        if stanza.kind == "term":
            yield _term(id, stanza, default_type, scopes)
        elif name := stanza.first("name"):  # `part_of` refers to `BFO:0000050`.
            yield from (Label(each, name) for each in [id, *map(_xref, stanza.all("xref"))])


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
    for scope in SCOPES:  # As OBO 1.0 wrote them.
        own = stanza.all(f"{scope.lower()}_synonym")
        term.synonyms += [Synonym(clause.quoted(words=2)[0], scope) for clause in own]
    for tag, before, expected in ("is_a", [IS_A], "ID"), ("relationship", [], "RELATION ID"):
        for clause in stanza.all(tag):
            words = before + clause.text().split()
            if len(words) != 2:
                raise clause.error(f"expected `{tag}: {expected}`")
            if _NOT_OF_ALL.search(clause.value):
                term.left_out.append(NOT_OF_ALL)
            else:
                term.links.append(Link(*words))
    return term


def _synonym(clause: Clause, scopes: dict[str, str]) -> Synonym:
    """Without a scope of its own, it has that of its type, or else RELATED."""
    text, rest = clause.quoted(words=2)
    words = re.split(r"[\[{!]", rest, maxsplit=1)[0].split()
    own = words.pop(0).upper() if words and words[0].upper() in SCOPES else ""
    type = words[0] if words else ""
    return Synonym(text, own or scopes.get(type) or "RELATED", type)


def _xref(clause: Clause) -> str:
    """Without the description that may follow its id."""
    return clause.text().partition(' "')[0]
