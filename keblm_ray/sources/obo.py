"""Reads an ontology as OBO, as OWL in RDF/XML, or as OBO Graph JSON, which give the same tables.

Labels and synonyms give names, the namespace the type, definitions descriptions, and comments
documents. A link gives a triple, unless it is conditional, negated or part of an equivalence.
Obsolete terms are left out, and imports are not fetched.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input
from keblm_ray.sources.ontologies.obo_text import read_obo
from keblm_ray.sources.ontologies.owl import rdf_xml_cuts, read_obo_graph, read_rdf_xml
from keblm_ray.sources.ontologies.terms import (
    COMPLEX_LINK,
    IS_A,
    Entry,
    Header,
    Survey,
    Term,
    note_entries,
)
from keblm_ray.sources.pieces import Notes, Piece, PiecewiseSource
from keblm_ray.sources.reading.files import CONVERT_ONTOLOGY, InputFile
from keblm_ray.sources.reading.slices import portions
from keblm_ray.sources.tables import (
    ALTERNATIVE,
    PREFERRED,
    RELATION_CODE,
    RELATION_WITHOUT_WORDS,
    SYNONYM,
    XREF,
    RawRows,
)

Scope = Literal["EXACT", "NARROW", "BROAD", "RELATED"]
Scopes = Annotated[
    list[Annotated[Scope, BeforeValidator(lambda scope: str(scope).upper())]],
    AfterValidator(lambda scopes: sorted(set(scopes))),
]
Roots = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda ids: [ids] if isinstance(ids, str) else ids),
    AfterValidator(lambda ids: sorted(set(ids))),
]
COMMON_RELATIONS = {
    "BFO:0000050": "part of",
    "BFO:0000051": "has part",
    "BFO:0000066": "occurs in",
    "RO:0000087": "has role",
    "RO:0001025": "located in",
    "RO:0002200": "has phenotype",
    "RO:0002202": "develops from",
    "RO:0002211": "regulates",
    "RO:0002212": "negatively regulates",
    "RO:0002213": "positively regulates",
}
"""An extract of an ontology often uses these without defining them."""
_GRAPH = re.compile(rb'\{\s*"graphs"\s*:')
_CAMEL_CASE = re.compile(r"(?<=[a-z])[A-Z](?=[a-z])")


class Obo(PiecewiseSource):
    tables = ("concepts", "names", "descriptions", "triples", "documents", "xrefs")
    file_names = (r".*\.obo", r".*\.(owl|rdf)", r".*\.json")
    version = 2
    correction = (
        "Version 1 took discarded synonyms for names, codes such as BFO:0000050 for relations, and "
        "negated or conditional links for true ones. It cut a definition at an inner quotation "
        "mark, and kept no cross-references."
    )

    format: Literal["obo"] = "obo"
    namespace: Name = "obo"
    scopes: Scopes = Field(default=["EXACT"])
    """The synonyms that count as names: any of `EXACT`, `NARROW`, `BROAD` and `RELATED`."""
    under: Roots | None = None
    """Keeps only these terms and all below them by `is_a`, such as `HP:0000118` for phenotypes."""
    language: str = "en"
    """The language of the texts to take from OWL. Those that state none are always taken."""
    relations: dict[str, str] = Field(default={})
    """The words for relations by their ids, in place of the file's: `{"RO:0002162": in taxon}`."""

    def files(self) -> list[InputFile]:
        """Passes over a folder's JSON files that do not begin as an ontology does."""
        files = super().files()
        if len(files) == 1 and (files[0].entry or self.location.name == files[0].name):
            return files
        ontologies = [
            file for file in files if file.suffix != ".json" or _GRAPH.match(file.beginning())
        ]
        if not ontologies:
            problem = f"{self.path} has no file whose name fits, but JSON of other kinds."
            raise InputError(files[0].diagnose() or problem)
        return ontologies

    def stated_terms(self) -> str | None:
        """Returns by default the licence that OBO Foundry's ontologies give in their header."""
        found = []
        for file in self.files():
            with suppress(InputError):  # Such a file is one that `skip_bad_files` left out.
                headers = (entry for entry in self._entries(file) if isinstance(entry, Header))
                found += next(headers, Header([])).licences
        return self.licence or ", ".join(dict.fromkeys(found)) or None

    def iris(self) -> dict[str, str]:
        """Returns the IRI that the files state for each term's id, or else an empty string."""
        found: dict[str, str] = {}
        for file in self.files():
            with suppress(InputError):  # Such a file is one that `skip_bad_files` left out.
                terms = (entry for entry in self._entries(file) if isinstance(entry, Term))
                found |= {term.id: term.iri for term in terms}
        return found

    def pieces(self, input: Input, size: float) -> list[list[Piece]]:
        [file], parts = input, portions(input, size, rdf_xml_cuts)
        reading: list[Piece] = [partial(self._note_entries, part) for [part] in parts]
        return [reading, [partial(self._add_terms, file)]]

    def _note_entries(self, file: InputFile, rows: RawRows, notes: Notes) -> None:
        note_entries(self._entries(file), notes)

    def _add_terms(self, file: InputFile, rows: RawRows, notes: Notes) -> None:
        survey = Survey(notes)
        outside = self._outside_of_branches(file, survey)
        for term in survey.whole_terms():
            if not (term.is_class and term.is_described):
                continue
            rows.tally.records += 1
            if term.is_obsolete:
                rows.tally.drop("obsolete term")
                if len(term.replaced_by) == 1 and term.replaced_by[0] not in outside:
                    rows.add("xrefs", term.replaced_by[0], ALTERNATIVE, term.id)
                continue
            if term.id in outside:
                rows.tally.drop("term of another branch")
                continue
            for reason in term.left_out:
                rows.tally.drop(reason)
            if any(term.names):
                self._add_texts(term, survey, rows)
                self._add_links(term, survey, outside, rows)
            else:
                rows.tally.suspect("term without a name")
        if not rows.tally.records:
            raise file.error(
                f"has no [Term] stanza of OBO, and no class of OWL. {CONVERT_ONTOLOGY}. If it only "
                "imports others, which are not fetched, give the ontology's merged release"
            )

    def _entries(self, file: InputFile) -> Iterator[Entry]:
        """Chooses the parser by how the file begins, since `.owl` names several syntaxes."""
        start = file.beginning()
        if start.startswith(b"<") or file.suffix in (".xml", ".rdf"):
            return read_rdf_xml(file, self.language)
        if start.startswith(b"{") or file.suffix == ".json":
            return read_obo_graph(file)
        return read_obo(file)

    def _outside_of_branches(self, file: InputFile, survey: Survey) -> set[str]:
        """Returns the ids of the terms that `under` leaves out."""
        if not self.under:
            return set()
        outside, children = set[str](), defaultdict[str, list[str]](list)
        for term in survey.terms():
            outside.add(term.id)
            for parent in (link.tail for link in term.links if link.relation == IS_A):
                children[parent].append(term.id)
        if unknown := [id for id in self.under if id not in outside and id not in children]:
            raise file.error(f"has no term {unknown[0]}, which the key under names")
        waiting = list(self.under)
        while waiting:
            outside.discard(id := waiting.pop())
            waiting += children.pop(id, ())
        return outside

    def _add_texts(self, term: Term, survey: Survey, rows: RawRows) -> None:
        for name in filter(None, term.names):
            rows.add("names", term.id, name, PREFERRED)
        for synonym in term.synonyms:
            if survey.is_discarded(term, synonym):
                rows.tally.drop("discarded synonym")
            elif synonym.scope not in self.scopes:
                rows.tally.drop(f"{synonym.scope} synonym")
            else:
                rows.add_text("names", term.id, synonym.text, SYNONYM)
        if type := next(filter(None, term.types), term.default_type):
            rows.add("types", term.id, type)
        for table, texts in ("descriptions", term.definitions), ("documents", term.comments):
            for text in texts:
                rows.add_text(table, term.id, text)
        for kind, ids in (ALTERNATIVE, term.alternative_ids), (XREF, term.xrefs):
            for id in filter(None, ids):
                rows.add("xrefs", term.id, kind, id)

    def _add_links(self, term: Term, survey: Survey, outside: set[str], rows: RawRows) -> None:
        for link in [*term.links, *map(survey.restrictions.get, term.restrictions)]:
            if link is None:
                rows.tally.drop(COMPLEX_LINK)
            elif link.tail in survey.obsolete:
                rows.tally.drop("link to an obsolete term")
            elif link.tail in outside:
                rows.tally.drop("link to another branch")
            elif words := self._in_words(link.relation, survey):
                rows.add("triples", term.id, words, link.tail)
            else:
                rows.tally.suspect(f"{RELATION_WITHOUT_WORDS} ({link.relation[:80]})")

    def _in_words(self, relation: str, survey: Survey) -> str | None:
        """Returns the user's words, the file's, ours, or else those in an id such as `#hasPart`."""
        names = [known.get(relation) for known in (self.relations, survey.labels, COMMON_RELATIONS)]
        if not RELATION_CODE.fullmatch(relation):
            last_part = re.split("[/#:]", relation)[-1]
            names.append(_CAMEL_CASE.sub(lambda capital: f" {capital[0].lower()}", last_part))
        worded = (name for name in names if name and not RELATION_CODE.fullmatch(name))
        return next((name.replace("_", " ") for name in worded), None)
