"""Records are versioned JSON files that say what a folder holds, and whether it is still whole.

Weights carry a SHA-256 for each file. Prepared data is too large to read for that alone, so its
records have each file's size, and Parquet checks each page as it is read.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, Field

from keblm_ray.errors import DamageError, InputError
from keblm_ray.store.location import Location

FORMAT = 3
"""Runs and fine-tunings are stored in this format. `runs/migrate.py` knows the earlier ones."""

Checksums = dict[str, str]
"""Holds the SHA-256 of each file, by its path below a folder."""


class Record(BaseModel):
    """A record is a small JSON file with a format version.

    A folder's record is written after its other files, so a folder counts as whole exactly when
    its record is there. Unlike renaming a folder, that also works on object stores.
    """

    format: int = FORMAT

    def write(self, file: Location) -> None:
        file.write_bytes(self.model_dump_json(indent=2).encode() + b"\n")

    @classmethod
    def find(cls, file: Location) -> Self | None:
        try:
            return cls.read(file)
        except (FileNotFoundError, NotADirectoryError):
            return None

    @classmethod
    def find_whole(cls, file: Location) -> Self | None:
        """Also returns None for a damaged file, which suits a record that can be made again."""
        try:
            return cls.find(file)
        except DamageError:
            return None

    @classmethod
    def read(cls, file: Location) -> Self:
        content = file.read_bytes()
        try:
            return cls.parse(content, file)
        except InputError:
            # pyarrow asks an object's size first, and so cuts one that is replaced meanwhile.
            if file.read_bytes() == content:
                raise
        return cls.read(file)

    @classmethod
    def parse(cls, content: str | bytes, file: Location) -> Self:
        try:
            fields = json.loads(content)
            if fields["format"] > FORMAT:
                raise InputError(
                    f"{file} has format {fields['format']}, and this keblm-ray reads formats up "
                    f"to {FORMAT}. Upgrade keblm-ray."
                )
            return cls.model_validate(cls.upgrade(fields, file))
        except (ValueError, TypeError, KeyError):
            raise DamageError(file, "Or it was not written by keblm-ray.") from None

    @classmethod
    def upgrade(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        """Returns the fields in today's format. A record that has changed overrides this."""
        return fields


class SizedRecord(Record):
    """Describes a folder of prepared data, with the size of each file beside it."""

    sizes: dict[str, int] = Field({})

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names of the files that belong beside the record."""

    @classmethod
    def of_whole_folder(cls, file: Location) -> Self | None:
        """Finds the record, and raises `DamageError` if it or one of its files is not whole."""
        if record := cls.find(file):
            found = file.parent.sizes()
            for name in record.names():
                if name not in found or record.sizes.get(name, found[name]) != found[name]:
                    raise DamageError(file.parent / name)
        return record

    def write(self, file: Location) -> None:
        """Notes the files' sizes too, so call it once they are stored."""
        found = file.parent.sizes()
        self.sizes = {name: found[name] for name in self.names()}
        super().write(file)


def checksums_of(folder: Location, names: Iterable[str]) -> Checksums:
    return {name: (folder / name).digest() for name in names}


def damaged_files(folder: Location, checksums: Checksums) -> list[str]:
    """Returns the names of the files that are missing, or have other bytes."""
    return [name for name in checksums if not has_checksum(folder / name, checksums[name])]


def has_checksum(file: Location, checksum: str) -> bool:
    return file.is_file() and file.digest() == checksum


def safetensors_metadata(file: Location) -> dict[str, str]:
    """Reads only the header, and raises `ValueError` unless the file is as long as that says."""
    size = file.stamp()[0]
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, size)))
    metadata = header.pop("__metadata__", {})
    end = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    if size != 8 + length + end:
        raise ValueError("it is cut short")
    return metadata
