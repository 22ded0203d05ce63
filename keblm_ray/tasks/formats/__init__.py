"""Parses labelled data. No error quotes a text, since it may be clinical."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import InputFile, find_files
from keblm_ray.sources.reading.locating import locate
from keblm_ray.sources.tables import Tally
from keblm_ray.store import Location

WHAT_WE_TAKE = (
    "We take doccano's JSON Lines, Label Studio's JSON, JSON-MIN and CoNLL, Usagi's CSV, brat, "
    "BioC, PubTator, CoNLL, a table of mentions, and JSON Lines such as "
    '{"text": "…", "spans": [{"start": 0, "end": 6, "type": "Finding", "concept_id": "D1"}]}'
)
_OTHER_TOOLS = {
    "WebAnno or INCEpTION": r"\s*#FORMAT=WebAnno",
    "a tool built on UIMA": r'(?s)\s*<.*<?xmi:XMI\b|\s*\{\s*"(%TYPES|%HEADER|_context)"',
    "MedCATtrainer": r'(?s)\s*\{\s*"projects"\s*:\s*\[.*"(documents|cuis)"\s*:',
}
"""The exports of these tools begin like this, and no reader takes them."""
_BEGINNING = 4096


@dataclass(frozen=True)
class SplitFiles:
    """Tells a parser where one split's examples are."""

    path: str
    encoding: str = "utf-8"
    tally: Tally = field(default_factory=Tally)
    """The parser counts here what it leaves out."""
    found: list[Location] = field(default_factory=list)
    """Lists the files that the parser has asked for."""
    sha256: str | None = None

    @property
    def location(self) -> Location:
        """Returns where `path` is read. An address is downloaded first."""
        return locate(self.path, self.sha256)

    def named(self, *patterns: str) -> list[InputFile]:
        """Returns the files at the path. In a folder, their names must match a pattern."""
        files = find_files(self.location, patterns, self.encoding)
        self.found.extend(file.location for file in files)
        return files

    def checked(self, *patterns: str) -> list[InputFile]:
        """Returns the same files, but refuses one that is empty or another tool's export."""
        files = self.named(*patterns)
        for file in files:
            if not starts_with(file, r"\s*\S") and (problem := file.diagnose()):
                raise InputError(problem)
        for tool, sign in _OTHER_TOOLS.items():
            if starts_with(files[0], sign):
                raise files[0].error(f"is an export of {tool}. {WHAT_WE_TAKE}")
        return files


def starts_with(file: InputFile, pattern: str) -> bool:
    """Returns whether a file's text begins so. Its reader reports one that cannot be read."""
    with suppress(OSError, UnicodeError), file.open() as stream:
        return bool(re.match(pattern, stream.read(_BEGINNING).decode(file.codec, "replace")))
    return False
