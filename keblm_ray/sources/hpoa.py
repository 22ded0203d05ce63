"""The Human Phenotype Ontology's disease annotations, `phenotype.hpoa`."""

import re
from typing import Literal

from keblm_ray.errors import InputError
from keblm_ray.sources.base import Source
from keblm_ray.sources.delimited import read_rows
from keblm_ray.sources.lines import line_error
from keblm_ray.sources.tables import Reading, TableBuilder

COLUMNS = ("database_id", "disease_name", "qualifier", "hpo_id", "frequency", "aspect")
RELATIONS = {
    "P": "has phenotype",
    "I": "has mode of inheritance",
    "C": "has clinical course",
    "M": "has clinical modifier",
    "H": "has past medical history",
}
# No patient of n, 0%, or the term "Excluded".
NEVER = re.compile(r"0+([.,]0*)?\s*(/\s*\d+|%)?|HP:0040285|excluded", re.IGNORECASE)


class Hpoa(Source):
    tables = ("concepts", "names", "triples")
    names_from = "obo"

    format: Literal["hpoa"] = "hpoa"

    def read(self) -> Reading:
        file, builder = self.file, TableBuilder(self.tables)
        names: dict[str, set[str]] = {}
        for number, cells in read_rows(file, COLUMNS):
            disease, name, qualifier, term, frequency, aspect = cells
            if not (disease and name and term):
                raise line_error(file, number, "database_id, disease_name or hpo_id is empty")
            if qualifier.upper() not in ("", "NOT"):
                raise line_error(file, number, "the qualifier is neither empty nor NOT")
            if aspect.upper() not in RELATIONS:
                raise line_error(file, number, f"the aspect is none of {', '.join(RELATIONS)}")

            names.setdefault(disease, set()).add(name)
            if qualifier:
                builder.drop("negated with NOT")
            elif NEVER.fullmatch(frequency):
                builder.drop("frequency of zero")
            else:
                builder.add("triples", disease, RELATIONS[aspect.upper()], term)

        if not names:
            raise InputError(f"{file} has a header, but no annotations.")
        for disease, spellings in names.items():
            # The file marks no spelling as preferred, and the order of its rows must not matter.
            builder.add("concepts", disease, min(spellings), ("disease",))
            for name in sorted(spellings):
                builder.add("names", disease, name)
        return builder.finish()
