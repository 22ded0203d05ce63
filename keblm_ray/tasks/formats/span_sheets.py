"""Reads the sheet that `annotate --out` writes, after a person has corrected it.

A row's `text` says which words of its `sentence` are the span. People do not count characters, so
the offsets only choose among several places that have those words.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from keblm_ray.errors import InputError
from keblm_ray.linking.segmentation import Offsets
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import Records, open_records
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.formats.annotations import Annotation, Document

SHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_NEEDED = ("text", "sentence", "concept_id")
_APOSTROPHE = re.compile(r"^'(?=\s*[=+\-@＝＋－＠])")  # noqa: RUF001
"""In CSV, it keeps a spreadsheet from running a cell as a formula."""


class _Row(NamedTuple):
    number: int
    id: str
    file: str
    text: str
    concept_id: str
    type: str
    decision: str
    start: str
    end: str
    sentence_start: str
    sentence: str

    @property
    def offsets(self) -> tuple[str, str]:
        return self.start, self.end


class _Sentence(NamedTuple):
    start: float
    """One that a person has added has no start, and comes last."""
    text: str


def is_span_sheet(file: InputFile) -> bool:
    """Knows such a sheet by its columns. One with `mention` is a table of mentions."""
    with suppress(InputError):
        if file.suffix in SHEET_SUFFIXES:
            sheet = open_records(file, _NEEDED)
            return sheet.has(*_NEEDED) and not sheet.has("mention")
    return False


def read_span_sheet(file: InputFile, tally: Tally) -> Iterator[Document]:
    """Yields each document as the sentences that the sheet has of it, in their order."""
    sheet, columns = open_records(file, _NEEDED), _Row._fields[1:]
    if not sheet.has(*_NEEDED):
        raise file.error(f"needs the columns {', '.join(_NEEDED)}, or else text and spans")
    rows = [
        _Row(number, *(_APOSTROPHE.sub("", cell) for cell in cells))
        for number, cells in sheet.rows(columns, prose=["text", "sentence"])
    ]
    rows = [row for row in rows if row.text or row.sentence]  # A DataFrame keeps each text's row.
    tally.drop("row whose decision is reject", sum(map(_is_rejected, rows)))
    types = {row.type for row in rows if row.type}
    usual_type = types.pop() if len(types) == 1 else "" if types else "entity"
    for id, sentences in _by_sentence(sheet, rows).items():
        document = Document(id, "")
        for sentence, members in sorted(sentences.items(), key=lambda item: item[0].start):
            document.text += "\n\n" * bool(document.text)
            for row, (start, end) in _placed(sheet, sentence, members):
                if not (type := row.type or usual_type):
                    raise sheet.error(row.number, "its type is empty, and the sheet has several")
                place = len(document.text) + start, len(document.text) + end
                document.annotations.append(Annotation((place,), type, row.concept_id))
            document.text += sentence.text
        document.annotations = sorted(dict.fromkeys(document.annotations), key=lambda a: a.span)
        yield document
    if all(row.text for row in rows):
        tally.doubt(
            "sheet without the sentences in which no span was found, so that what was missed there "
            "is neither learnt nor counted. annotate --with-text writes those too, as does "
            "to_frame(with_text=True)"
        )


def _by_sentence(sheet: Records, rows: list[_Row]) -> dict[str, dict[_Sentence, list[_Row]]]:
    """Groups the rows by document and sentence. An added row joins the sentence that it quotes."""
    documents = defaultdict[str, dict[_Sentence, list[_Row]]](dict)
    by_id, by_words = dict[str, str](), dict[str, str]()
    for row in sorted(rows, key=lambda row: not (row.id and row.sentence_start)):
        if not row.sentence:
            raise sheet.error(row.number, "it needs its sentence")
        words, start = _words(row.sentence), _number(row.sentence_start)
        if row.id and row.file:
            id = row.id if row.id == row.file else f"{row.file}:{row.id}"
        else:
            unnamed = by_words.get(words, f"{sheet.file.plain_name}:{row.number}")
            id = by_id.get(row.id, row.id) or unnamed
        by_id[row.id or id] = by_words[words] = id
        sentence = _Sentence(float("inf") if start is None else start, row.sentence)
        if sentence not in documents[id] and start is None:
            quoted = [known for known in documents[id] if words in _words(known.text)]
            sentence = min(quoted, key=lambda known: len(known.text), default=sentence)
        documents[id].setdefault(sentence, []).append(row)
    return documents


def _placed(
    sheet: Records, sentence: _Sentence, rows: list[_Row]
) -> Iterator[tuple[_Row, Offsets]]:
    """Yields each span's place. Rows that must choose get what the certain ones have left."""
    taken, undecided = list[Offsets](), defaultdict[tuple[Offsets, ...], list[_Row]](list)
    for row in rows:
        if not row.text or _is_rejected(row):
            continue
        first, last = (-1 if n is None else n - sentence.start for n in map(_number, row.offsets))
        if not (places := _places(row.text, sentence.text, first, last)):
            raise sheet.error(row.number, "its text is not in its sentence. Copy it from there")
        if len(places) == 1:
            taken.append(places[0])
            yield row, places[0]
        else:
            undecided[tuple(places)].append(row)
    for choices, alike in undecided.items():
        free = [(a, b) for a, b in choices if not any(a < end and at < b for at, end in taken)]
        if len(free) != len(alike):
            problem = "its text is in its sentence several times. Add a row for each, or its start"
            raise sheet.error(alike[0].number, problem)
        yield from zip(alike, free, strict=True)


def _places(text: str, sentence: str, first: float, last: float) -> list[Offsets]:
    """Returns where a sentence has a text, in any case and spacing.

    Whole words are preferred, and then what lies where the row's offsets say.
    """
    pattern = r"\s+".join(map(re.escape, text.split()))
    places = [found.span(1) for found in re.finditer(f"(?=({pattern}))", sentence, re.IGNORECASE)]
    whole = [
        (start, end)
        for start, end in places
        if start == first or not any(map(str.isalnum, sentence[:start][-1:] + sentence[end:][:1]))
    ]
    places = whole or places
    at_the_start = [(start, end) for start, end in places if start == first]
    return at_the_start or [(a, b) for a, b in places if a < last and first < b] or places


def _is_rejected(row: _Row) -> bool:
    return row.decision.lower() in ("reject", "rejected")


def _words(text: str) -> str:
    return " ".join(text.split())


def _number(cell: str) -> int | None:
    """Reads an offset. Beside empty cells, pandas writes 12 as 12.0, and Excel may group digits."""
    digits = re.sub(r"\.0$|[,.\s](?=[0-9]{3})", "", cell)
    return int(digits) if re.fullmatch(r"[0-9]{1,9}", digits) else None
