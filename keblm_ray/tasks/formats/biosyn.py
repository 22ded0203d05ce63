"""BioSyn's preprocessed queries."""

from collections.abc import Iterator

from keblm_ray.linking.ids import concept_ids
from keblm_ray.sources.files import find_files, line_error, plain_name, read_lines
from keblm_ray.tasks.examples import Mention


def read_queries(path: str) -> Iterator[Mention]:
    for file in find_files(path, r".*\.concept"):
        for number, line in enumerate(read_lines(file), start=1):
            if not line.strip():
                continue
            cells = line.strip().split("||")
            if len(cells) != 5:
                raise line_error(file, number, "expected PMID||start|end||type||mention||id")
            document, _, _, text, concepts = cells
            id, parts = f"{plain_name(file)}:{number}", tuple(text.split("|"))
            yield Mention(id, document, parts, concept_ids(concepts), id_cell=concepts)
