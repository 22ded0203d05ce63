"""The Human Phenotype Ontology's disease annotations, `phenotype.hpoa`."""

import re
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.errors import InputError
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import line_error
from keblm_ray.sources.tables import PREFERRED, RawRows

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
    file_names = r".*\.hpoa"
    terms = "The licence of the Human Phenotype Ontology: https://hpo.jax.org/app/license"

    format: Literal["hpoa"] = "hpoa"
    namespace: Name = "obo"

    @property
    def needs_names(self) -> bool:
        return True

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        names: dict[str, set[str]] = {}
        for number, cells in Sheet.with_columns(file, COLUMNS).rows(COLUMNS, comments=True):
            disease, name, qualifier, term, frequency, aspect = cells
            if not (disease and name and term):
                raise line_error(file, number, "database_id, disease_name or hpo_id is empty")
            if qualifier.upper() not in ("", "NOT"):
                raise line_error(file, number, "the qualifier is neither empty nor NOT")
            if aspect.upper() not in RELATIONS:
                raise line_error(file, number, f"the aspect is none of {', '.join(RELATIONS)}")

            rows.tally.records += 1
            names.setdefault(disease, set()).add(name)
            if qualifier:
                rows.tally.drop("negated with NOT")
            elif NEVER.fullmatch(frequency):
                rows.tally.drop("frequency of zero")
            else:
                rows.add("triples", disease, RELATIONS[aspect.upper()], term)

        if not names:
            raise InputError(f"{file} has a header, but no annotations.")
        for disease, spellings in names.items():
            rows.add("types", disease, "disease")
            # The file marks no spelling as preferred, and the order of its rows must not matter.
            for name in sorted(spellings):
                rows.add("names", disease, name, PREFERRED)
