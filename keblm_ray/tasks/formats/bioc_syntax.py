"""BioC's documents, from its XML or its JSON. The two have the same parts under other names."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from keblm_ray.reading.files import InputFile
from keblm_ray.reading.json_files import json_lines, read_json
from keblm_ray.reading.xml_files import Element, children

_LISTS = ("passage", "sentence", "annotation")


class Place(BaseModel):
    offset: NonNegativeInt
    length: NonNegativeInt


class Note(BaseModel):
    """An annotation."""

    infons: dict[str, object] = {}
    locations: list[Place] = []
    text: str | None = None


class Passage(BaseModel):
    """Or a sentence."""

    offset: NonNegativeInt
    text: str | None = None
    sentences: list["Passage"] = []
    annotations: list[Note] = []


class Article(BaseModel):
    """A document."""

    id: str
    passages: list[Passage]
    annotations: list[Note] = []


def read_articles(file: InputFile) -> Iterator[Article]:
    is_xml = file.beginning().startswith(b"<") or file.suffix == ".xml"
    for number, fields in enumerate(_of_xml(file) if is_xml else _of_json(file), start=1):
        try:
            yield Article.model_validate(fields)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "it"
            problem = f"this is not BioC: {place} is missing or of another type"
            raise file.line_error(number, problem, "document") from None


def _of_xml(file: InputFile) -> Iterator[dict[str, Any]]:
    elements = children(file, ["collection"], "a collection in BioC")
    return (_fields(element) for element in elements if element.tag == "document")


def _fields(element: Element) -> dict[str, Any]:
    fields = {each.tag: each.text for each in element.iterchildren("id", "offset", "text")}
    fields |= {f"{tag}s": list(map(_fields, element.iterchildren(tag))) for tag in _LISTS}
    fields["infons"] = {each.get("key", ""): each.text for each in element.iterchildren("infon")}
    return fields | {"locations": [dict(each.attrib) for each in element.iterchildren("location")]}


def _of_json(file: InputFile) -> Iterator[object]:
    """A collection, a document, or a list of either, as PubTator's service also returns them."""
    is_lines = file.suffix == ".jsonl"
    whole = [each for _, each in json_lines(file)] if is_lines else read_json(file)
    for value in whole if isinstance(whole, list) else [whole]:
        inner = value.get("documents", value.get("PubTator3")) if isinstance(value, dict) else None
        yield from inner if isinstance(inner, list) else [value]
