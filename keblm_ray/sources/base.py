"""What every input format provides."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from keblm_ray.errors import InputError
from keblm_ray.settings import Settings
from keblm_ray.sources.tables import Reading
from keblm_ray.storage import Location


class Source(Settings):
    """One entry under a recipe's `sources`: a format's settings, and its reader."""

    tables: ClassVar[tuple[str, ...]]
    """The tables that this format can fill."""
    names_from: ClassVar[str | None] = None
    """The format that names the concepts which this one mentions only by id."""

    format: str
    path: str
    """A local path or a URI. A name that ends in `.gz` is decompressed."""

    def path_from(self, base: Path) -> str:
        """`path` as every process can open it, whatever its working folder."""
        return self.path if "://" in self.path else str(Location.of(self.path, base))

    @property
    def file(self) -> Location:
        file = Location.of(self.path)
        if not file.is_file():
            problem = "is a folder, not a file" if file.exists() else "does not exist"
            raise InputError(f"{file} {problem}.")
        return file

    @abstractmethod
    def read(self) -> Reading:
        """Parse the file, or raise an `InputError` that names the line."""
