"""Reads plain text with a document on each line, or in each paragraph."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import MAX_LINE, NOT_NOTES, InputFile
from keblm_ray.sources.tables import RawRows


class Text(Source):
    tables = ("documents",)
    file_names = (rf"{NOT_NOTES}.*\.txt",)
    allows_empty_files = True  # A folder of notes may well have a blank one.
    version = 2
    correction = "Version 1 read a saved web page as documents."

    format: Literal["text"] = "text"
    namespace: Name = "text"
    document: Literal["line", "paragraph"] = "line"
    """One document is a `line`, or a `paragraph` between empty lines."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        texts = map(str.strip, file.lines()) if self.document == "line" else _paragraphs(file)
        for text in filter(None, texts):
            rows.tally.records += 1
            rows.add("documents", blake2b(text.encode(), digest_size=8).hexdigest(), text)


def _paragraphs(file: InputFile) -> Iterator[str]:
    lines, length = list[str](), 0
    for number, line in enumerate(map(str.strip, chain(file.lines(), [""])), start=1):
        length += len(line)
        if not line:
            yield " ".join(lines)
            lines, length = [], 0
        elif length > MAX_LINE:
            raise file.line_error(number, f"this paragraph has over {MAX_LINE:,} characters")
        else:
            lines.append(line)
