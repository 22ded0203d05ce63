"""The Comparative Toxicogenomics Database's vocabularies of diseases (MEDIC) and chemicals."""

from collections.abc import Iterator
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import line_error
from keblm_ray.sources.tables import PREFERRED, SYNONYM, RawRows
from keblm_ray.store import Location

KINDS = {"disease": ("DiseaseID", "DiseaseName"), "chemical": ("ChemicalID", "ChemicalName")}
COMMON = ("Definition", "ParentIDs")
SYNONYMS = ("Synonyms", "MESHSynonyms", "CTDCuratedSynonyms")
"""Newer chemicals files have the last two in place of the first."""


class Ctd(Source):
    tables = ("concepts", "names", "descriptions", "triples")
    file_names = r"(CTD_)?(diseases|chemicals|medic)[^_]*\.(tsv|csv)"
    terms = "Free, but its header requires you to cite, link to and notify CTD."

    format: Literal["ctd"] = "ctd"
    namespace: Name = "ctd"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        sheet = Sheet.with_columns(file, *((*own, *COMMON) for own in KINDS.values()))
        kind = next(kind for kind, own in KINDS.items() if sheet.has(*own))
        for number, cells in sheet.rows([*KINDS[kind], *COMMON, *SYNONYMS], comments=True):
            id, name, definition, parents, *synonyms = cells
            if not (id and name):
                raise line_error(file, number, f"{' or '.join(KINDS[kind])} is empty")
            rows.tally.records += 1
            rows.add("names", id, name, PREFERRED)
            rows.add("types", id, kind)
            for synonym in _items(*synonyms):
                rows.add("names", id, synonym, SYNONYM)
            for parent in _items(parents):
                rows.add("triples", id, "is a", parent)
            if definition:
                rows.add("descriptions", id, definition)

    def _alternative_ids_in(self, file: Location) -> Iterator[tuple[str, str]]:
        """MEDIC merges OMIM's diseases into MeSH's, and a corpus may use either id."""
        sheet, columns = Sheet.with_columns(file, COMMON), ("DiseaseID", "AltDiseaseIDs")
        if sheet.has(*columns):
            for _, (id, others) in sheet.rows(columns, comments=True):
                yield from ((id, other) for other in _items(others))


def _items(*cells: str) -> list[str]:
    return [item for cell in cells for item in map(str.strip, cell.split("|")) if item]
