"""Where a split's examples are, for the reader of their format."""

from dataclasses import dataclass, field

from keblm_ray.reading.files import InputFile
from keblm_ray.reading.finding import find_files
from keblm_ray.sources.tally import Tally


@dataclass(frozen=True)
class SplitFiles:
    path: str
    encoding: str = "utf-8"
    format: str = ""
    tally: Tally = field(default_factory=Tally)
    """Takes what the reader leaves out."""

    def named(self, *patterns: str) -> list[InputFile]:
        return find_files(self.path, patterns, self.encoding, self.format)
