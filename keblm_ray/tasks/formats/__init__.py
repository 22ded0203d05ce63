"""Parses labelled data. No error quotes a text, since it may be clinical."""

from dataclasses import dataclass, field

from keblm_ray.sources.reading.files import InputFile, find_files
from keblm_ray.sources.tables import Tally


@dataclass(frozen=True)
class SplitFiles:
    """Tells a parser where one split's examples are."""

    path: str
    encoding: str = "utf-8"
    tally: Tally = field(default_factory=Tally)
    """The parser counts here what it leaves out."""

    def named(self, *patterns: str) -> list[InputFile]:
        """Returns the files at the path. In a folder, their names must match a pattern."""
        return find_files(self.path, patterns, self.encoding)
