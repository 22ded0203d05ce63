"""Descriptions of molecules by PubChem id, laid out as in ChEBI-20. They come without names."""

from typing import Literal

from pydantic import PositiveInt

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import line_error
from keblm_ray.sources.tables import RawRows

COLUMNS = ("CID", "description")


class Chebi20(Source):
    tables = ("descriptions",)
    file_names = r"(?!readme|licen[cs]e).*\.(txt|tsv|csv)"
    terms = "Text from ChEBI and PubChem, under their terms. ChEBI-20 is BSD 3-Clause."

    format: Literal["chebi20"] = "chebi20"
    namespace: Name = "pubchem"
    min_words: PositiveInt = 10
    """Shorter descriptions are dropped, since they say little more than "a natural product"."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for number, (id, text) in Sheet.with_columns(file, COLUMNS).rows(COLUMNS):
            if not id:
                raise line_error(file, number, "CID is empty")
            rows.tally.records += 1
            if len(text.split()) < self.min_words:
                rows.tally.drop(f"fewer than {self.min_words} words")
            else:
                rows.add("descriptions", id, text)
