"""BioSyn's preprocessed queries and dictionaries."""

from collections.abc import Iterator
from typing import Literal

from keblm_ray.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.files import find_files, plain_name
from keblm_ray.sources.lines import line_error, read_lines
from keblm_ray.sources.tables import SYNONYM, RawRows
from keblm_ray.tasks.examples import Mention, concept_ids


def read_queries(path: str) -> Iterator[Mention]:
    for file in find_files(path, r".*\.concept"):
        for number, line in enumerate(read_lines(file), start=1):
            if not line.strip():
                continue
            if len(cells := line.strip().split("||")) != 5:
                raise line_error(file, number, "expected PMID||start|end||type||mention||id")
            document, _, _, text, concepts = cells
            id, parts = f"{plain_name(file)}:{number}", tuple(text.split("|"))
            yield Mention(id, document, parts, concept_ids(concepts))


class BiosynNames(Source):
    """No recipe takes this format: its dictionaries hold mentions from the task's own splits."""

    tables = ("names",)
    file_names = r".*\.txt"

    format: Literal["biosyn"] = "biosyn"
    namespace: Name = "biosyn"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for number, line in enumerate(read_lines(file), start=1):
            if not line.strip():
                continue
            id, bars, names = line.partition("||")
            if not (bars and id.strip()):
                raise line_error(file, number, "expected id||name")
            for name in names.split("|"):
                rows.add_text("names", id.strip(), name.strip(), SYNONYM)
