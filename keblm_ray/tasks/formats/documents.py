"""Reads the formats that mark mentions by their offsets in a document: PubTator, brat and BioC."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt, ValidationError

from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.markup import Element, stream_children
from keblm_ray.sources.reading.objects import json_lines, read_json
from keblm_ray.sources.reading.sheets import normalize_title
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.annotations import Annotation, Document, Pieces
from keblm_ray.tasks.formats.spans import read_spans


def _matching_text(
    file: InputFile, variants: Iterable[str], mentions: list[Annotation], described: str
) -> str:
    """Returns the first variant of a text in which all mentions stand at their offsets."""
    first_misfits = []
    for text in variants:
        misfits = [mention.line for mention in mentions if not mention.is_at(text)]
        if not misfits:
            return text
        first_misfits.append(misfits[0])
    raise file.line_error(max(first_misfits), f"the mention is not at these offsets of {described}")


# PubTator has a title, an abstract, and a row for each mention.

_PUBTATOR_TEXT = re.compile(r"([^|\t]+)\|([ta])\|(.*)", re.IGNORECASE)
_NO_WORD = re.compile(r"[\d\W]*")
_OFFSET = re.compile(r"\d{1,9}", re.ASCII)


def read_pubtator(files: SplitFiles) -> Iterator[Document]:
    for file in files.checked(r".*\.(txt|pubtator)"):
        yield from read_pubtator_file(file, files.tally)


def read_pubtator_file(file: InputFile, tally: Tally) -> Iterator[Document]:
    document, texts = None, list[str]()
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        text = _PUBTATOR_TEXT.match(line.lstrip())
        cells = [cell.strip() for cell in line.split("\t")]
        if text and text[2].lower() == "t":
            yield from [_with_text(file, document, texts)] if document else []
            document, texts = Document(text[1], "", number), [text[3]]
        elif not document or (text[1] if text else cells[0]) != document.id:
            raise file.line_error(number, "expected PMID|t|title, or a line of the PMID above")
        elif text:
            texts.append(text[3])
        elif len(cells) > 1 and (
            cells[1].isdecimal() or (cells[4:] and _NO_WORD.fullmatch(cells[1]))
        ):
            document.annotations.append(_pubtator_mention(file, number, cells))
        elif len(cells) < 4:  # Any longer row is a relation, such as CID.
            tally.suspect("row that is neither a mention nor a relation")
    yield from [_with_text(file, document, texts)] if document else []


def _with_text(file: InputFile, document: Document, texts: list[str]) -> Document:
    # Some files count the spaces at the ends of the title and the abstract, and some do not.
    variants = " ".join(texts), " ".join(map(str.rstrip, texts))
    text = _matching_text(file, variants, document.annotations, "the title, a space and the text")
    return replace(document, text=text)


def _pubtator_mention(file: InputFile, number: int, cells: list[str]) -> Annotation:
    if len(cells) < 5 or not all(map(_OFFSET.fullmatch, cells[1:3])):
        problem = "expected PMID, start, end, text, type and id, with tabs between them"
        raise file.line_error(number, problem)
    _, start, end, text, type, ids, parts, *_ = [*cells, "", ""]
    conjuncts = tuple(filter(None, parts.split("|")))
    return Annotation(((int(start), int(end)),), type, ids, conjuncts, text, number)


# brat's standoff format has `NAME.ann` beside `NAME.txt`.

_BRAT_PIECES = r"\d{1,9} \d{1,9}(?: ?; ?\d{1,9} \d{1,9})*"
_BRAT_MENTION = re.compile(rf"(T\S*)\t(\S+) ({_BRAT_PIECES})(?:\t(.*))?", re.ASCII)
_BRAT_CONCEPT = re.compile(r"N\S*\t\S+ (\S+) (\S+)")
"""BioNLP 2013 names the two arguments `Annotation:` and `Referent:`, and has them in any order."""
_BRAT_OTHER = re.compile(r"[REAM#*]\S*\t")
"""These lines hold relations, events, attributes, notes and equivalences."""


def read_brat(files: SplitFiles) -> Iterator[Document]:
    for file in files.named(r".*\.ann"):
        if (text_file := file.beside(f"{file.stem}.txt")) is None:
            raise file.error(f"needs its text, {file.stem}.txt, beside it")
        mentions = list(_brat_mentions(file, files.tally))
        # brat counts every character, but a text may since have got a mark or other line endings.
        stored = "".join(text_file.lines(limit=None, newline=""))
        unix = stored.replace("\r\n", "\n")
        variants = stored, unix, unix.replace("\n", "\r\n"), f" {stored}"
        text = _matching_text(file, variants, mentions, text_file.name)
        yield Document(file.stem, text, annotations=mentions)


def _brat_mentions(file: InputFile, tally: Tally) -> Iterator[Annotation]:
    matches, concepts = [], defaultdict(list)
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if mention := _BRAT_MENTION.fullmatch(line):
            matches.append((number, mention))
        elif concept := _BRAT_CONCEPT.match(line):
            target, id = (
                concept.group(2, 1) if concept[1].startswith("Referent:") else concept.groups()
            )
            concepts[target.removeprefix("Annotation:")].append(id.removeprefix("Referent:"))
        elif line.startswith("T") or (line and not (matches or "\t" in line)):
            problem = "expected T1, a tab, TYPE START END, a tab, and the mention"
            raise file.line_error(number, problem)
        elif line and not _BRAT_OTHER.match(line):
            tally.suspect("line that is none of brat's")
    strays = concepts.keys() - {match[1] for _, match in matches}
    tally.suspect("concept of something other than a mention", len(strays))
    for number, match in matches:
        id, type, offsets, text = match.groups()
        pieces = tuple((int(a), int(b)) for a, b in map(str.split, offsets.split(";")))
        yield Annotation(pieces, type, "|".join(concepts[id]), quoted=text or None, line=number)


# BioC has passages at stated offsets. Its XML and its JSON have the same parts under other names.

_BIOC_LISTS = ("passage", "sentence", "annotation")
_BIOC_IDS = ("identifier", "identifiers", "conceptid", "mesh", "omim", "cui", "ncbigene", "id")
"""BioC leaves it to each data set what to call a mention's concept."""


class _BiocLocation(BaseModel):
    offset: NonNegativeInt
    length: NonNegativeInt


class _BiocAnnotation(BaseModel):
    infons: dict[str, object] = {}
    locations: list[_BiocLocation] = []
    text: str | None = None


class _BiocPassage(BaseModel):
    """Holds a passage, or one of its sentences."""

    offset: NonNegativeInt
    text: str | None = None
    sentences: list["_BiocPassage"] = []
    annotations: list[_BiocAnnotation] = []


class _BiocDocument(BaseModel):
    id: str
    passages: list[_BiocPassage]
    annotations: list[_BiocAnnotation] = []


class _Segment(NamedTuple):
    """Holds the text of a passage or sentence, with its offset in the file and start in ours."""

    offset: int
    start: int
    text: str


def read_bioc(files: SplitFiles) -> Iterator[Document]:
    for file in files.checked(r".*\.(xml|bioc)", r".*\.jsonl?"):
        is_xml = file.beginning().startswith(b"<") or file.suffix == ".xml"
        for number, fields in enumerate(_bioc_xml(file) if is_xml else _bioc_json(file), start=1):
            try:
                parsed = _BiocDocument.model_validate(fields)
            except ValidationError as error:
                place = ".".join(map(str, error.errors()[0]["loc"])) or "it"
                problem = f"this is not BioC: {place} is missing or of another type"
                raise file.line_error(number, problem, "document") from None
            yield _bioc_document(file, parsed, files.tally)


def _bioc_xml(file: InputFile) -> Iterator[dict[str, Any]]:
    elements = stream_children(file, ["collection"], "a collection in BioC")
    return (_xml_as_json(element) for element in elements if element.tag == "document")


def _xml_as_json(element: Element) -> dict[str, Any]:
    find = element.iterchildren
    fields = {child.tag: child.text for child in find("id", "offset", "text")}
    fields |= {f"{tag}s": list(map(_xml_as_json, find(tag))) for tag in _BIOC_LISTS}
    fields["infons"] = {infon.get("key", ""): infon.text for infon in find("infon")}
    return fields | {"locations": [dict(location.attrib) for location in find("location")]}


def _bioc_json(file: InputFile) -> Iterator[object]:
    """Reads a collection, a document, or a list of either, as PubTator's service returns them."""
    is_lines = file.suffix == ".jsonl"
    whole = [value for _, value in json_lines(file)] if is_lines else read_json(file)
    for value in whole if isinstance(whole, list) else [whole]:
        inner = value.get("documents", value.get("PubTator3")) if isinstance(value, dict) else None
        yield from inner if isinstance(inner, list) else [value]


def _bioc_document(file: InputFile, parsed: _BiocDocument, tally: Tally) -> Document:
    """Joins the passages with one space, whatever gaps their offsets leave."""
    parts = [part for passage in parsed.passages for part in (passage, *passage.sentences)]
    segments = list(_segments(parsed.passages))
    text = " ".join(segment.text for segment in segments)
    document = Document(parsed.id, text)
    marks = [mark for part in parts for mark in part.annotations] + parsed.annotations
    for number, mark in enumerate(marks, start=1):
        infons = {
            normalize_title(k): v.strip() for k, v in mark.infons.items() if isinstance(v, str)
        }
        if not mark.locations:
            tally.drop("annotation of a whole document")
            continue
        keys = [*_BIOC_IDS, *(key for key in infons if key.endswith("identifier"))]
        ids, type = next(filter(None, map(infons.get, keys)), ""), infons.get("type") or "entity"
        possible = _possible_pieces(mark, segments)
        readings = [Annotation(pieces, type, ids, quoted=mark.text or None) for pieces in possible]
        readings.sort(key=lambda reading: reading.text_in(text) != mark.text)
        annotation = next((found for found in readings if found.is_at(text)), None)
        is_conjunct = infons.get("compositerole") == "IndividualMention"
        if is_conjunct and readings and _add_conjunct(document, annotation or readings[0]):
            continue
        if not annotation:
            where = f"document {parsed.id[:40]}, annotation"
            raise file.line_error(number, "the mention is not at these offsets", where)
        document.annotations.append(annotation)
    return document


def _segments(passages: list[_BiocPassage]) -> Iterator[_Segment]:
    start = 0
    for passage in passages:
        for part in [passage] if passage.text else passage.sentences:
            if part.text:
                yield _Segment(part.offset, start, part.text)
                start += len(part.text) + 1


def _possible_pieces(mark: _BiocAnnotation, segments: list[_Segment]) -> Iterator[Pieces]:
    """Yields the pieces if offsets count characters, and if they count bytes. Files do both.

    Last come the offsets as they stand. In BC5CDR those are right where a passage's own is not,
    since that counts a quote in the title as `&apos;`.
    """
    for in_bytes in (False, True):
        pieces = []
        for place in mark.locations:
            before = (segment for segment in reversed(segments) if segment.offset <= place.offset)
            if (segment := next(before, None)) is None:
                return
            ends = [place.offset - segment.offset, place.offset + place.length - segment.offset]
            if in_bytes:
                ends = [len(segment.text.encode()[:at].decode(errors="ignore")) for at in ends]
            pieces.append((segment.start + ends[0], segment.start + ends[1]))
        yield tuple(pieces)
    yield tuple((place.offset, place.offset + place.length) for place in mark.locations)


def _add_conjunct(document: Document, conjunct: Annotation) -> bool:
    """Adds it to the composite that it overlaps, and returns whether there is one.

    BC5CDR annotates the whole, and then each conjunct, whose text is surer than its offsets.
    """
    for at in reversed(range(len(document.annotations))):
        whole = document.annotations[at]
        if whole.span.start < conjunct.span.end and conjunct.span.start < whole.span.end:
            parts = (*whole.parts, conjunct.quoted or conjunct.text_in(document.text))
            document.annotations[at] = replace(whole, parts=parts)
            return True
    return False


DOCUMENTS = {"bioc": read_bioc, "brat": read_brat, "pubtator": read_pubtator, "spans": read_spans}
