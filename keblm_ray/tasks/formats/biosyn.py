"""BioSyn's preprocessed queries."""

from collections.abc import Iterator

from keblm_ray.linking.ids import concept_ids
from keblm_ray.tasks.examples import Mention
from keblm_ray.tasks.formats.splits import SplitFiles


def read_queries(files: SplitFiles) -> Iterator[Mention]:
    for file in files.named(r".*\.concept"):
        for number, line in enumerate(file.lines(), start=1):
            if not line.strip():
                continue
            cells = line.strip().split("||")
            if len(cells) != 5:
                raise file.line_error(number, "expected PMID||start|end||type||mention||id")
            document, _, _, text, concepts = cells
            id, parts = f"{file.plain_name}:{number}", tuple(text.split("|"))
            yield Mention(id, document, parts, concept_ids(concepts), id_cell=concepts)
