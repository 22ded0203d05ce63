"""PubTator: a title, an abstract, and a row for each mention."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from keblm_ray.linking.ids import concept_ids
from keblm_ray.sources.files import find_files, line_error, read_lines
from keblm_ray.store import Location
from keblm_ray.tasks.examples import TypedSpan

_TEXT = re.compile(r"([^|\t]+)\|([ta])\|(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Annotation:
    span: TypedSpan
    id_cell: str
    parts: tuple[str, ...]
    """Of a composite, where the corpus spells them out."""

    @property
    def concepts(self) -> tuple[str, ...]:
        return concept_ids(self.id_cell)


@dataclass
class Abstract:
    line: int
    pmid: str
    text: str
    """The title, a space and the abstract, which is what the offsets count."""
    annotations: list[Annotation] = field(default_factory=list)


def read_abstracts(path: str) -> Iterator[Abstract]:
    for file in find_files(path, r".*\.(txt|pubtator)"):
        yield from _read(file)


def _read(file: Location) -> list[Abstract]:
    abstracts: list[Abstract] = []
    for number, line in enumerate(read_lines(file), start=1):
        if not line.strip():
            continue
        text, cells = _TEXT.match(line), [cell.strip() for cell in line.split("\t")]
        if text and text[2].lower() == "t":
            abstracts.append(Abstract(number, text[1], text[3]))
            continue
        if not abstracts or (text[1] if text else cells[0]) != abstracts[-1].pmid:
            raise line_error(file, number, "expected PMID|t|title, or a line of the PMID above")
        if text:
            abstracts[-1].text += f" {text[3]}"
        elif len(cells) < 4 or cells[1].isdecimal():  # Any other row is a relation, such as CID.
            try:
                abstracts[-1].annotations.append(_annotation(cells, abstracts[-1].text))
            except ValueError as error:
                raise line_error(file, number, str(error)) from None
    return abstracts


def _annotation(cells: list[str], text: str) -> Annotation:
    if len(cells) < 5 or not cells[2].isdecimal():
        raise ValueError("expected PMID, start, end, text, type and id, with tabs between them")
    start, end = int(cells[1]), int(cells[2])
    mention, type, concepts, parts, *_ = [*cells[3:], "", ""]
    if not start < end <= len(text) or _letters(text[start:end]) != _letters(mention):
        raise ValueError("the mention is not at these offsets of the title, a space and the text")
    conjuncts = tuple(filter(None, parts.split("|")))
    return Annotation(TypedSpan(start, end, type), concepts, conjuncts)


def _letters(text: str) -> str:
    """NCBI-disease has a mention that is spelt with other punctuation than its span."""
    return re.sub(r"\W", "", text).lower()
