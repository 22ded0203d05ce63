"""Reads plain text with a document in each file, on each line, or in each paragraph."""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain
from typing import Literal

from pydantic import field_serializer

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import MAX_LINE, NOT_NOTES, InputFile, is_archive
from keblm_ray.sources.reading.notes import is_one_note
from keblm_ray.sources.reading.records import TABLE_SUFFIXES
from keblm_ray.sources.tables import RawRows

Unit = Literal["file", "line", "paragraph"]
LONGEST_TITLE = 40


class Text(Source):
    tables = ("documents",)
    file_names = (rf"{NOT_NOTES}.*\.txt",)
    allows_empty_files = True  # A folder of notes may well have a blank one.
    version = 2
    correction = "Version 1 read a saved web page, or the raw lines of a table, as documents."

    format: Literal["text"] = "text"
    namespace: Name = "text"
    document: Unit | None = None
    """One document is a `file`, a `line`, or a `paragraph` between empty lines. By default it is
    each file of a folder or a glob, and each line of a single file, unless that is one note. A
    table, JSON or XML is read as text only with this key."""

    @field_serializer("document")
    def _by_path(self, document: Unit | None) -> Unit | None:
        """Lets the default into fingerprints, since it decides what a file gives."""
        if document:
            return document
        path = self.location
        return None if path.is_file() and not is_archive(path) else "file"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        if not self.document:
            _refuse_table(file)
        unit = self._by_path(self.document) or ("file" if is_one_note(file) else "line")
        for text in filter(None, _documents(file, unit)):
            rows.tally.records += 1
            rows.add("documents", blake2b(text.encode(), digest_size=8).hexdigest(), text)


def _refuse_table(file: InputFile) -> None:
    """Such a file would be read without any error, and its markup be learnt as language."""
    start = file.start(4096).decode(file.codec, "replace").lstrip()
    titles = [title.strip(' "\r').lower() for title in re.split("[,;|\t]", start.split("\n")[0])]
    is_header = "text" in titles and len(titles) > 1 and max(map(len, titles)) <= LONGEST_TITLE
    as_it_is = "To take it as it stands, give the key document: line, or file"
    if file.suffix in TABLE_SUFFIXES or is_header or re.match(r'(\[\s*)?\{\s*"[^"]*"\s*:', start):
        raise file.error(f"is a table, not text. Read it with format: table. {as_it_is}")
    if file.suffix == ".xml" or start.startswith("<?xml"):
        raise file.error(f"is XML, not text. Give its format, such as pubmed. {as_it_is}")


def _documents(file: InputFile, unit: Unit) -> Iterable[str]:
    if unit == "file":
        return [" ".join(file.text("Give the key document: line, or paragraph").split())]
    return map(str.strip, file.lines()) if unit == "line" else _paragraphs(file)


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
