"""Defines the linker that a fine-tuning saves. It cannot be made again, so damage is an error."""

import json
from typing import Any, Self

import pyarrow as pa
from pydantic import Field

from keblm_ray.errors import DamageError
from keblm_ray.linking.calibration import Calibration
from keblm_ray.linking.dictionary import FILES, Dictionary
from keblm_ray.linking.dictionary_cache import cached_names
from keblm_ray.linking.settings import VERSION, Splitting
from keblm_ray.model.finding import ModelFolder
from keblm_ray.store import Location, Record, fingerprint
from keblm_ray.store.record import Checksums, checksums_of, damaged_files

LINKER_FOLDER, LINKER_RECORD = "linker", "linker.json"
LINKER_FILES = LINKER_RECORD, *FILES
_MEND = "Run its finetune again, which mends it."


class SavedLinker(Record):
    """A fine-tuning saves this record beside `model/`, so that the model links as it was scored.

    It is not in the model's folder, which people share: the names may be licensed, and the added
    mentions may be clinical text.
    """

    model: str
    """The linker belongs to the model whose manifest has this fingerprint."""
    dictionary: str
    """The dictionary beside the record has this fingerprint."""
    described: str
    """Describes that dictionary, for messages."""
    split: str
    """The model scored `top1` on this split."""
    top1: float
    splitting: Splitting
    used_documents: bool
    """Says whether that score had the help of the mentions' abstracts."""
    calibration: Calibration
    checksums: Checksums = Field({})

    @classmethod
    def beside(cls, model: ModelFolder) -> Self | None:
        try:
            linker = cls.read(linker_folder(model) / LINKER_RECORD)
        except OSError:  # Those who may read the model need not be allowed to read this.
            return None
        except DamageError:
            raise DamageError(linker_folder(model) / LINKER_RECORD, _MEND) from None
        return linker if linker.model == model.manifest.fingerprint else None

    @classmethod
    def upgrade(cls, fields: dict[str, Any], file: Location) -> dict[str, Any]:
        """Checks the record itself, where a wrong digit would silently change the decisions."""
        if "checksum" in fields or "checksums" in fields:
            stated = fields.pop("checksum")
            if stated != fingerprint(fields):
                raise DamageError(file)
        return fields

    def store(self, dictionary: Dictionary, out: Location) -> None:
        discard_linker(out)
        dictionary.store(folder := out / LINKER_FOLDER)
        fields = json.loads(self.model_dump_json()) | {"checksums": checksums_of(folder, FILES)}
        content = json.dumps(fields | {"checksum": fingerprint(fields)}, indent=2)
        (folder / LINKER_RECORD).write_bytes(f"{content}\n".encode())

    def load_dictionary(self, model: ModelFolder, strip_punctuation: bool) -> Dictionary:
        """Returns the dictionary beside the record, in today's spelling."""
        folder = linker_folder(model)
        if damaged := damaged_files(folder, self.checksums):
            raise DamageError(folder / damaged[0], _MEND)
        try:
            stored = Dictionary.load(folder, strip_punctuation)
            is_same = stored.fingerprint == self.dictionary
        except (KeyError, ValueError, pa.ArrowException):  # Parquet does not check its own footer.
            is_same = False
        if not is_same:
            raise DamageError(folder, _MEND)
        if stored.has_todays_spelling:
            return stored
        return cached_names(self.dictionary, strip_punctuation, stored.respelt)

    def was_scored_with(self, dictionary: Dictionary, model: ModelFolder) -> bool:
        """An earlier linker knew its dictionary by another spelling, which has to be renewed."""
        if self.calibration.version == VERSION:
            return dictionary.fingerprint == self.dictionary
        own = self.load_dictionary(model, dictionary.strip_punctuation)
        return dictionary.fingerprint == own.fingerprint


def linker_folder(model: ModelFolder) -> Location:
    return model.folder.parent / LINKER_FOLDER


def discard_linker(out: Location) -> None:
    if (out / LINKER_FOLDER / LINKER_RECORD).exists():
        for name in LINKER_FILES:
            (out / LINKER_FOLDER / name).delete()
