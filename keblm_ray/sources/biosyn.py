"""BioSyn's dictionaries: `id||name` on each line."""

from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.tables import SYNONYM, RawRows


class BiosynNames(Source):
    """No recipe takes this format: its dictionaries hold mentions from the task's own splits."""

    tables = ("names",)
    file_names = (r"(?!readme|licen[cs]e).*\.txt",)

    format: Literal["biosyn"] = "biosyn"
    namespace: Name = "biosyn"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for number, line in enumerate(file.lines(), start=1):
            if not line.strip():
                continue
            id, bars, names = line.partition("||")
            if not (bars and id.strip()):
                raise file.line_error(number, "expected id||name")
            rows.tally.records += 1
            for name in names.split("|"):
                rows.add_text("names", id.strip(), name.strip(), SYNONYM)
