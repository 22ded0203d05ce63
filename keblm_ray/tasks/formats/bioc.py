"""BioC: passages at stated offsets, with their annotations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from keblm_ray.reading.files import InputFile
from keblm_ray.reading.sheets import plain
from keblm_ray.sources.tally import Tally
from keblm_ray.tasks.formats.bioc_syntax import Article, Note, Passage, read_articles
from keblm_ray.tasks.formats.documents import Annotation, Document
from keblm_ray.tasks.formats.splits import SplitFiles

ID_KEYS = ("identifier", "identifiers", "conceptid", "mesh", "omim", "cui", "ncbigene", "id")
"""BioC leaves it to each corpus what to call a mention's concept."""


class _Stretch(NamedTuple):
    """A passage's or a sentence's text."""

    offset: int
    """As the file states it."""
    start: int
    """In the document's text."""
    text: str


def read_documents(files: SplitFiles) -> Iterator[Document]:
    for file in files.named(r".*\.(xml|bioc)", r".*\.jsonl?"):
        for article in read_articles(file):
            yield _document(file, article, files.tally)


def _document(file: InputFile, article: Article, tally: Tally) -> Document:
    """Its text is its passages with a space between them, whatever gaps their offsets leave."""
    passages = [each for own in article.passages for each in (own, *own.sentences)]
    stretches = list(_stretches(article.passages))
    text = " ".join(each.text for each in stretches)
    document = Document(article.id, text)
    notes = [note for each in passages for note in each.annotations] + article.annotations
    for number, note in enumerate(notes, start=1):
        infons = {plain(key): x.strip() for key, x in note.infons.items() if isinstance(x, str)}
        if not note.locations:
            tally.drop("annotation of a whole document")
            continue
        keys = [*ID_KEYS, *(key for key in infons if key.endswith("identifier"))]
        id = next(filter(None, map(infons.get, keys)), "")
        type = infons.get("type") or "entity"
        readings = [Annotation(each, type, id) for each in _placings(note, stretches)]
        readings.sort(key=lambda each: each.text_in(text) != note.text)
        fits = (x for x in readings if x.is_at(text, note.text or x.text_in(text)))
        if (annotation := next(fits, None)) is None:
            where = f"document {article.id[:40]}, annotation"
            raise file.line_error(number, "the mention is not at these offsets", where)
        if infons.get("compositerole") == "IndividualMention":
            _add_part(document, annotation)
        else:
            document.annotations.append(annotation)
    return document


def _stretches(passages: list[Passage]) -> Iterator[_Stretch]:
    start = 0
    for each in (x for own in passages for x in ([own] if own.text else own.sentences)):
        if each.text:
            yield _Stretch(each.offset, start, each.text)
            start += len(each.text) + 1


def _placings(note: Note, stretches: list[_Stretch]) -> Iterator[tuple[tuple[int, int], ...]]:
    """Its pieces if offsets count characters, and if they count UTF-8's bytes. Corpora do both."""
    for in_bytes in (False, True):
        pieces = []
        for place in note.locations:
            before = (each for each in reversed(stretches) if each.offset <= place.offset)
            if (stretch := next(before, None)) is None:
                return
            ends = [place.offset - stretch.offset, place.offset + place.length - stretch.offset]
            if in_bytes:
                ends = [len(stretch.text.encode()[:at].decode(errors="ignore")) for at in ends]
            pieces.append((stretch.start + ends[0], stretch.start + ends[1]))
        yield tuple(pieces)


def _add_part(document: Document, part: Annotation) -> None:
    """BC5CDR gives each conjunct of a composite as an annotation, after that of the whole."""
    for at in reversed(range(len(document.annotations))):
        whole = document.annotations[at]
        if whole.span.start <= part.span.start and part.span.end <= whole.span.end:
            parts = (*whole.parts, part.text_in(document.text))
            document.annotations[at] = replace(whole, parts=parts)
            return
    document.annotations.append(part)
