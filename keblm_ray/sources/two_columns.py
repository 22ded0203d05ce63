"""A plain dictionary: an id and a name on each line, with a header or without."""

from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.reading.headers import of_ids_and_names
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.damaged_ids import doubt_replaced
from keblm_ray.sources.tables import SYNONYM, RawRows


class TwoColumns(Source):
    tables = ("names",)
    file_names = (r"(?!readme|licen[cs]e).*\.(csv|tsv|txt)", r".*\.xlsx")
    version = 2
    correction = "Version 1 read a header such as ICD10 as a concept."

    format: Literal["two-column"] = "two-column"
    namespace: Name = "table"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for _, (id, name) in of_ids_and_names(file).rows(["concept_id", "name"]):
            rows.tally.records += 1
            doubt_replaced(id, name, rows.tally)
            rows.add_text("names", id, name if id else "", SYNONYM)
