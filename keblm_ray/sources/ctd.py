"""Reads the Comparative Toxicogenomics Database's diseases (MEDIC) and chemicals."""

from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.records import find_header, split_items
from keblm_ray.sources.tables import ALTERNATIVE, PREFERRED, SYNONYM, RawRows

KINDS = {"disease": ("DiseaseID", "DiseaseName"), "chemical": ("ChemicalID", "ChemicalName")}
COMMON = ("Definition", "ParentIDs")
SYNONYMS = ("Synonyms", "MESHSynonyms", "CTDCuratedSynonyms")
"""Newer chemicals files have the last two in place of the first."""


class Ctd(Source):
    tables = ("concepts", "names", "descriptions", "triples", "xrefs")
    file_names = (r"(CTD_)?(diseases|chemicals|medic)[^_]*\.(tsv|csv)",)
    terms = "Free, but its header requires you to cite, link to and notify CTD."

    format: Literal["ctd"] = "ctd"
    namespace: Name = "ctd"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        sheet = find_header(file, *((*columns, *COMMON) for columns in KINDS.values()))
        kind = next(kind for kind in KINDS if sheet.has(*KINDS[kind]))
        columns = [*KINDS[kind], *COMMON, "AltDiseaseIDs", *SYNONYMS]
        for _, cells in sheet.rows(columns, comments=True):
            id, name, definition, parents, other_ids, *synonyms = cells
            rows.tally.records += 1
            if not (id and name):
                rows.tally.suspect(f"{' or '.join(KINDS[kind])} is empty")
                continue
            rows.add("names", id, name, PREFERRED)
            rows.add("types", id, kind)
            for synonym in split_items(synonyms, "|"):
                rows.add("names", id, synonym, SYNONYM)
            for parent in split_items([parents], "|"):
                rows.add("triples", id, "is a", parent)
            if definition:
                rows.add("descriptions", id, definition)
            # MEDIC merges OMIM's diseases into MeSH's, and a corpus may use either id.
            for other in split_items([other_ids], "|"):
                rows.add("xrefs", id, ALTERNATIVE, other)
