"""Reads the Human Phenotype Ontology's disease annotations, `phenotype.hpoa`.

A row gives a triple, unless it says NOT or has a frequency of zero. The file names the diseases,
and another source of the namespace has to name the phenotypes.
"""

import re
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.records import find_header
from keblm_ray.sources.tables import PREFERRED, RawRows

COLUMNS = ("database_id", "disease_name", "qualifier", "hpo_id", "frequency", "aspect")
RELATIONS = {
    "P": "has phenotype",
    "I": "has mode of inheritance",
    "C": "has clinical course",
    "M": "has clinical modifier",
    "H": "has past medical history",
}
NEVER = re.compile(r"0+([.,]0*)?\s*(/\s*\d+|%)?|HP:0040285|excluded", re.IGNORECASE)
"""A frequency of zero is written as no patient in n, as 0%, or as the term "Excluded"."""


class Hpoa(Source):
    tables = ("concepts", "names", "triples")
    file_names = (r".*\.hpoa",)
    terms = "The licence of the Human Phenotype Ontology: https://hpo.jax.org/app/license"

    format: Literal["hpoa"] = "hpoa"
    namespace: Name = "obo"

    @property
    def needs_names(self) -> bool:
        return True

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        names: dict[str, set[str]] = {}
        for _, cells in find_header(file, COLUMNS).rows(COLUMNS, comments=True):
            disease, name, qualifier, term, frequency, aspect = cells
            rows.tally.records += 1
            if disease and name:
                names.setdefault(disease, set()).add(name)
            if not (disease and name and term):
                rows.tally.suspect("database_id, disease_name or hpo_id is empty")
            elif aspect.upper() not in RELATIONS:
                rows.tally.suspect(f"the aspect is none of {', '.join(RELATIONS)}")
            elif qualifier.upper() not in ("", "NOT"):
                rows.tally.suspect("the qualifier is neither empty nor NOT")
            elif qualifier:
                rows.tally.drop("negated with NOT")
            elif NEVER.fullmatch(frequency):
                rows.tally.drop("frequency of zero")
            else:
                rows.add("triples", disease, RELATIONS[aspect.upper()], term)

        if not names:
            raise file.error("has a header, but no annotations")
        for disease, spellings in names.items():
            rows.add("types", disease, "disease")
            # The file marks no spelling as preferred, and the order of its rows must not matter.
            for name in sorted(spellings):
                rows.add("names", disease, name, PREFERRED)
