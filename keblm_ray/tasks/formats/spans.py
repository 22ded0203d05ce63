"""Reads texts with spans: our own JSON and sheets, and the JSON of doccano and Label Studio."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.objects import ParquetTable, json_lines, read_json
from keblm_ray.tasks.formats import WHAT_WE_TAKE, SplitFiles, starts_with
from keblm_ray.tasks.formats.annotations import Annotation, Document
from keblm_ray.tasks.formats.browser_offsets import in_characters
from keblm_ray.tasks.formats.span_sheets import SHEET_SUFFIXES, is_span_sheet, read_span_sheet

Fields = dict[str, Any]

_OFFSET = re.compile(r"(\d{1,9})(\.0)?", re.ASCII)
_DOCCANO_LISTS = ("entities", "label", "labels", "annotations")
"""A project with relations has the first, any other the second, and old releases the rest."""
_ADDED_TO_JSON_MIN = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time")
_CONCEPT_CONTROLS = ("taxonomy", "text", "choices")
"""Label Studio has no field for a concept, so projects attach one of these controls to a span."""


class _Labelling(NamedTuple):
    """Holds what one person marked in one text."""

    text: str
    annotations: list[Annotation]
    rank: tuple[object, ...] = ()
    """Of several labellings of one text, that with the highest rank is kept."""
    has_ids: bool = False
    """If false, the tool has no place for a concept, or this text does not use it."""


class _ShapeError(Exception):
    """Says what is wrong with one object of a file."""


def read_spans(files: SplitFiles) -> Iterator[Document]:
    """Reads each text once. Where an export has no ids at all, a span's label is also its id."""
    by_text = defaultdict[tuple[str, str], list[_Labelling]](list)
    found = files.checked(r".*\.(jsonl|ndjson|json1?|csv|tsv|xlsx|parquet)")
    json_files = [f for f in found if f.suffix not in SHEET_SUFFIXES or has_lists_of_spans(f)]
    for sheet in (file for file in found if file not in json_files):
        if not json_files or is_span_sheet(sheet):  # An export may have other tables beside it.
            yield from read_span_sheet(sheet, files.tally)
    for file in json_files:
        for number, unit, fields in _objects(file):
            try:
                labellings = list(_labellings(fields))
            except _ShapeError as error:
                raise file.line_error(number, str(error), unit) from None
            files.tally.drop("task that was skipped, or that nobody has labelled", not labellings)
            has_id = isinstance(fields.get("id"), str)
            id = fields["id"] if has_id else f"{file.plain_name}:{number}"
            for labelling in labellings:
                by_text[id, labelling.text].append(labelling)
    kept = {key: max(group, key=lambda other: other.rank) for key, group in by_text.items()}
    files.tally.drop("further labelling of a text", sum(map(len, by_text.values())) - len(kept))
    has_ids = any(labelling.has_ids for labelling in kept.values())
    for (id, text), labelling in kept.items():
        marks = [m if has_ids else replace(m, id_cell=m.type) for m in labelling.annotations]
        yield Document(id, text, annotations=sorted(marks, key=lambda mark: mark.span))


def has_lists_of_spans(file: InputFile) -> bool:
    """Knows Parquet with a row for each text, as `annotate --corpus --with-text` writes it."""
    return file.suffix == ".parquet" and ParquetTable(file).has("text", "spans")


def _objects(file: InputFile) -> Iterator[tuple[int, str, Any]]:
    """Yields each object with its number, and the word for what that counts."""
    if file.suffix == ".parquet":
        for number, row in ParquetTable(file).objects(["id", "text", "spans"]):
            if row["text"] or row["spans"]:
                yield number, "row", row
    elif starts_with(file, r"\s*\{[^\S\n]*\S"):
        yield from ((number, "line", fields) for number, fields in json_lines(file))
    elif starts_with(file, r"\s*[\[{]"):
        whole = read_json(file)
        for number, fields in enumerate(whole if isinstance(whole, list) else [whole], start=1):
            yield number, "item", fields
    else:
        raise file.error(f"is not JSON. {WHAT_WE_TAKE}")


def _labellings(fields: Any) -> Iterator[_Labelling]:
    match fields:
        case {"data": dict(data)}:
            yield from _label_studio(data, fields)
        case {"annotation_id": _, "annotator": _}:
            yield from _label_studio_min(fields)
        case {"text": str(text), "spans": [*spans]}:
            yield _ours(text, spans)
        case {"spans": list()}:
            raise _ShapeError("it has spans, but not their text. Add that as text")
        case {"text": str(text)} | {"data": str(text)}:
            yield _doccano(text, fields)
        case _:
            raise _ShapeError(f"this is no text with spans. {WHAT_WE_TAKE}")


def _ours(text: str, spans: list[object]) -> _Labelling:
    annotations = []
    for number, span in enumerate(spans, start=1):
        match span:
            case {"start": start, "end": end, "type": type} if isinstance(span, dict):
                ids, quoted = _strings(span.get("concept_id")), span.get("text")
                annotations.append(_annotation(start, end, type, "|".join(ids), quoted))
            case _:
                raise _ShapeError(f"span {number} needs start, end and type. {WHAT_WE_TAKE}")
        if not annotations[-1].is_at(text):
            raise _ShapeError(f"span {number} is not at its offsets, which count characters from 0")
    return _Labelling(text, annotations, (bool(annotations),), has_ids=True)


def _doccano(text: str, fields: Fields) -> _Labelling:
    """Reads an example. Each member of a project has a file with all texts, labelled or not."""
    lists = [fields[key] for key in _DOCCANO_LISTS if isinstance(fields.get(key), list)]
    if not lists:
        raise _ShapeError(f"it has a text, but no list of spans. {WHAT_WE_TAKE}")
    annotations = []
    for span in next(filter(None, lists), []):
        match span:
            case [start, end, label] | {"start_offset": start, "end_offset": end, "label": label}:
                annotations.append(_annotation(start, end, label))
            case _:
                raise _ShapeError(f"its labels are not doccano's spans. {WHAT_WE_TAKE}")
    return _placed([text], annotations, (bool(annotations),))


def _label_studio(data: Fields, task: Fields) -> Iterator[_Labelling]:
    """Reads a task of the export JSON. Its predictions and drafts are no labels."""
    for labelling in _dicts(task.get("annotations") or task.get("completions")):
        if labelling.get("was_cancelled") or labelling.get("skipped"):
            continue
        values = []
        for result in _dicts(labelling.get("result")):
            for value in _dicts([result.get("value")]):
                notes = [note.get("text") for note in _dicts([result.get("meta")])]
                values.append(value | {"meta": notes})
        yield _placed(_texts(data), _regions(values), _rank(labelling))


def _label_studio_min(fields: Fields) -> Iterator[_Labelling]:
    """Reads a labelling of the export JSON-MIN, which has a field for each control."""
    if fields["annotation_id"]:
        values = [value for control in fields.values() for value in _dicts(control)]
        data = {key: value for key, value in fields.items() if key not in _ADDED_TO_JSON_MIN}
        yield _placed(_texts(data), _regions(values), _rank(fields))


def _rank(labelling: Fields) -> tuple[bool, str]:
    changed = labelling.get("updated_at") or labelling.get("created_at") or ""
    return bool(labelling.get("ground_truth")), str(changed)


def _texts(data: Fields) -> list[str]:
    """Returns the fields that may be the text, likeliest first. Each project names its own."""
    texts = {key: value for key, value in data.items() if isinstance(value, str)}
    return [texts[key] for key in sorted(texts, key=lambda key: (key != "text", -len(texts[key])))]


def _regions(values: list[Fields]) -> list[Annotation]:
    """Joins the values that Label Studio's controls give for each span. An id has a digit."""
    by_place = defaultdict(list)
    for value in values:
        if "startOffset" in value:
            raise _ShapeError("it labels HTML or paragraphs. We take the labels of a Text tag")
        if "start" in value and "end" in value:
            by_place[_offset(value["start"]), _offset(value["end"])].append(value)
    annotations = []
    for (start, end), group in by_place.items():
        chosen = (value.get(key) for key in (*_CONCEPT_CONTROLS, "meta") for value in group)
        codes = ([*filter(_has_digit, _leaves(items))] for items in chosen if type(items) is list)
        ids = "|".join(next(filter(None, codes), []))
        quoted = next((value["text"] for value in group if type(value.get("text")) is str), None)
        labels = [label for value in group for label in _strings(value.get("labels"))]
        for label in dict.fromkeys(labels or ["entity"]):
            annotations.append(_annotation(str(start), str(end), label, ids, quoted))
    return annotations


def _placed(texts: list[str], marks: list[Annotation], rank: tuple[object, ...]) -> _Labelling:
    for text in texts:
        if (placed := in_characters(text, marks)) is not None:
            return _Labelling(text, placed, rank, has_ids=any(mark.id_cell for mark in placed))
    raise _ShapeError("a span is not at its offsets of the text" if texts else "it has no text")


def _annotation(
    start: object, end: object, type: object, ids: str = "", quoted: object = None
) -> Annotation:
    if not (isinstance(type, str) and type.strip()):
        raise _ShapeError("the type or label of a span should be a word")
    quote = quoted if isinstance(quoted, str) else None
    return Annotation(((_offset(start), _offset(end)),), type.strip(), ids, quoted=quote)


def _offset(value: object) -> int:
    if not (number := _OFFSET.fullmatch(str(value))):
        raise _ShapeError("the start and end of a span should be whole numbers")
    return int(number[1])


def _dicts(values: object) -> list[Fields]:
    return [value for value in values if type(value) is dict] if type(values) is list else []


def _strings(values: object) -> list[str]:
    return [value for value in (values if type(values) is list else [values]) if type(value) is str]


def _leaves(items: list[object]) -> list[str]:
    """Returns each choice. One in a taxonomy is the last step of its path."""
    return [leaf.strip() for item in items for leaf in _strings(item)[-1:]]


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
