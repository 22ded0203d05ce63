"""Telling whether a stored result is still what was stored.

Weights carry a SHA-256 for each file. Prepared data is too large to read for that alone, so its
records have each file's size, and Parquet checks each page as it is read.
"""

import json
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from pydantic import Field

from keblm_ray.errors import DamageError
from keblm_ray.store.location import Location
from keblm_ray.store.record import Record

Checksums = dict[str, str]
"""By each file's path below a folder."""


def checksums_of(folder: Location, names: Iterable[str]) -> Checksums:
    return {name: (folder / name).digest() for name in names}


def damaged(folder: Location, checksums: Checksums) -> list[str]:
    """The files that are missing, or have other bytes."""
    return [name for name, own in checksums.items() if not has_checksum(folder / name, own)]


def has_checksum(file: Location, checksum: str) -> bool:
    return file.is_file() and file.digest() == checksum


def is_cut_short(file: Location) -> bool:
    """As far as the file itself tells. The first release stored no checksums."""
    with suppress(ValueError, KeyError, AttributeError):
        if file.name.endswith(".json"):
            json.loads(file.read_bytes())
        elif file.name.endswith(".safetensors"):
            safetensors_metadata(file)
        return False
    return True


def safetensors_metadata(file: Location) -> dict[str, str]:
    """Raises `ValueError` unless the file is as long as its header says. It reads no tensor."""
    size = file.stamp()[0]
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, size)))
    metadata = header.pop("__metadata__", {})
    if size != 8 + length + max((each["data_offsets"][1] for each in header.values()), default=0):
        raise ValueError("it is cut short")
    return metadata


class Sized(Record):
    """The record of a folder of prepared data."""

    sizes: dict[str, int] = Field({})
    """Of the files beside it. The first release stored none."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of those files."""

    @classmethod
    def of_whole_folder(cls, file: Location) -> Self | None:
        """None if there is no such record. Raises `DamageError` if it, or a file, is not whole."""
        if record := cls.find(file):
            found = file.parent.sizes()
            for name in record.names():
                if name not in found or record.sizes.get(name, found[name]) != found[name]:
                    raise DamageError(file.parent / name)
        return record

    def write(self, file: Location) -> None:
        """Once the files beside it are stored."""
        found = file.parent.sizes()
        self.sizes = {name: found[name] for name in self.names()}
        super().write(file)
