"""PubTator: a title, an abstract, and a row for each mention."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.tally import Tally
from keblm_ray.tasks.formats.documents import Annotation, Document
from keblm_ray.tasks.formats.splits import SplitFiles

_TEXT = re.compile(r"([^|\t]+)\|([ta])\|(.*)", re.IGNORECASE)
_NO_WORD = re.compile(r"[\d\W]*")
_OFFSET = re.compile(r"\d{1,9}", re.ASCII)


@dataclass
class _Record:
    pmid: str
    line: int
    texts: list[str]
    mentions: list[tuple[int, list[str]]] = field(default_factory=list)


def read_documents(files: SplitFiles) -> Iterator[Document]:
    for file in files.named(r".*\.(txt|pubtator)"):
        yield from read_file(file, files.tally)


def read_file(file: InputFile, tally: Tally) -> Iterator[Document]:
    record = None
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        text, cells = _TEXT.match(line.lstrip()), [cell.strip() for cell in line.split("\t")]
        if text and text[2].lower() == "t":
            yield from [_document(file, record)] if record else []
            record = _Record(text[1], number, [text[3]])
        elif not record or (text[1] if text else cells[0]) != record.pmid:
            raise file.line_error(number, "expected PMID|t|title, or a line of the PMID above")
        elif text:
            record.texts.append(text[3])
        elif len(cells) > 1 and (
            cells[1].isdecimal() or (cells[4:] and _NO_WORD.fullmatch(cells[1]))
        ):
            record.mentions.append((number, cells))
        elif len(cells) < 4:  # Any longer row is a relation, such as CID.
            tally.suspect("row that is neither a mention nor a relation")
    yield from [_document(file, record)] if record else []


def _document(file: InputFile, record: _Record) -> Document:
    """Offsets count the title, a space and the abstract, with or without spaces at their ends."""
    stated = [(at, _annotation(file, at, cells), cells[3]) for at, cells in record.mentions]
    first_misfits = []
    for text in " ".join(record.texts), " ".join(map(str.rstrip, record.texts)):
        misfits = [number for number, each, mention in stated if not each.is_at(text, mention)]
        if not misfits:
            return Document(record.pmid, text, record.line, [each for _, each, _ in stated])
        first_misfits.append(misfits[0])
    problem = "the mention is not at these offsets of the title, a space and the text"
    raise file.line_error(max(first_misfits), problem)


def _annotation(file: InputFile, number: int, cells: list[str]) -> Annotation:
    if len(cells) < 5 or not all(map(_OFFSET.fullmatch, cells[1:3])):
        problem = "expected PMID, start, end, text, type and id, with tabs between them"
        raise file.line_error(number, problem)
    type, concepts, parts, *_ = [*cells[4:], "", ""]
    conjuncts = tuple(filter(None, parts.split("|")))
    return Annotation(((int(cells[1]), int(cells[2])),), type, concepts, conjuncts)
