"""The versioned JSON files that say what a folder holds."""

import json
from typing import Self

from pydantic import BaseModel, ValidationError

from keblm_ray.errors import DamageError, InputError
from keblm_ray.store.location import Location

FORMAT = 2
"""The newest layout of what runs and fine-tunings store. All earlier ones still open."""


class Record(BaseModel):
    """A small JSON file with a format version.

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
        """For a record that can be made again."""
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
            return cls.model_validate(fields)
        except (ValueError, TypeError, KeyError, ValidationError):
            raise DamageError(file, "Or it was not written by keblm-ray.") from None
