"""Reads descriptions of molecules by PubChem id, laid out as in ChEBI-20. They have no names."""

from typing import Literal

from pydantic import PositiveInt

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import NOT_NOTES
from keblm_ray.sources.reading.records import find_header
from keblm_ray.sources.tables import RawRows

COLUMNS = ("CID", "description")


class Chebi20(Source):
    tables = ("descriptions",)
    file_names = (rf"{NOT_NOTES}.*\.(txt|tsv|csv)",)
    terms = "Text from ChEBI and PubChem, under their terms. ChEBI-20 is BSD 3-Clause."

    format: Literal["chebi20"] = "chebi20"
    namespace: Name = "pubchem"
    min_words: PositiveInt = 10
    """Shorter descriptions are dropped, since they say little more than "a natural product"."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for _, (id, text) in find_header(file, COLUMNS).rows(COLUMNS):
            rows.tally.records += 1
            if not id:
                rows.tally.suspect("CID is empty")
            elif len(text.split()) < self.min_words:
                rows.tally.drop(f"fewer than {self.min_words} words")
            else:
                rows.add("descriptions", id, text)
