"""brat's standoff format: `NAME.ann` beside `NAME.txt`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.tally import Tally
from keblm_ray.tasks.formats.documents import Annotation, Document
from keblm_ray.tasks.formats.splits import SplitFiles

_PIECES = r"\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*"
_MENTION = re.compile(rf"(T\S*)\t(\S+) ({_PIECES})(?:\t(.*))?", re.ASCII)
_CONCEPT = re.compile(r"N\S*\t\S+ (\S+) (\S+)")
_OTHER = re.compile(r"[REAM#*]\S*\t")
"""Relations, events, attributes, notes and equivalences."""


def read_documents(files: SplitFiles) -> Iterator[Document]:
    for file in files.named(r".*\.ann"):
        if (text := file.beside(f"{file.stem}.txt")) is None:
            raise file.error(f"needs its text, {file.stem}.txt, beside it")
        yield _document(file, text, files.tally)


def _document(file: InputFile, text_file: InputFile, tally: Tally) -> Document:
    mentions, concepts = [], defaultdict(list)
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        if mention := _MENTION.fullmatch(line):
            ends = (piece.split() for piece in mention[3].split(";"))
            annotation = Annotation(tuple((int(a), int(b)) for a, b in ends), mention[2], "")
            mentions.append((number, mention[1], annotation, mention[4]))
        elif concept := _CONCEPT.match(line):
            concepts[concept[1]].append(concept[2])
        elif line.startswith("T") or (line and not (mentions or "\t" in line)):
            problem = "expected T1, a tab, TYPE START END, a tab, and the mention"
            raise file.line_error(number, problem)
        elif line and not _OTHER.match(line):
            tally.suspect("line that is none of brat's")

    # brat counts every character, but a text may since have got a mark or other line endings.
    stored, first_misfits = "".join(text_file.lines(limit=None, newline="")), []
    unix = stored.replace("\r\n", "\n")
    for text in stored, unix, unix.replace("\n", "\r\n"), f" {stored}":
        misfits = [
            n for n, _, x, stated in mentions if not x.is_at(text, stated or x.text_in(text))
        ]
        if not misfits:
            own = [replace(x, id_cell="|".join(concepts[id])) for _, id, x, _ in mentions]
            return Document(file.stem, text, annotations=own)
        first_misfits.append(misfits[0])
    raise file.line_error(
        max(first_misfits), f"the mention is not at these offsets of {text_file.name}"
    )
