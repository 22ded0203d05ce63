"""What a fine-tuning keeps beside `model/`, so that it links as it was scored.

It is not in the model's folder, which people share: the names may be licensed, and the added
mentions may be clinical text.
"""

from typing import Self

from keblm_ray.linking.confidence import Calibration
from keblm_ray.linking.dictionary import FILES, Dictionary
from keblm_ray.linking.linker import Splitting
from keblm_ray.model.saved import SavedModel
from keblm_ray.store import Location, Record

FOLDER, RECORD = "linker", "linker.json"
ENTRIES = RECORD, *FILES


class KeptLinker(Record):
    model: str
    """The fingerprint in the manifest of the model that it belongs to."""
    dictionary: str
    """The fingerprint of the dictionary that is beside it."""
    described: str
    """That dictionary in words."""
    split: str
    """The split that it was scored on, with `top1`."""
    top1: float
    splitting: Splitting
    used_documents: bool
    """Whether that score had the help of the mentions' abstracts."""
    calibration: Calibration

    @classmethod
    def beside(cls, saved: SavedModel) -> Self | None:
        try:
            kept = cls.read(folder_beside(saved) / RECORD)
        except OSError:  # Those who may read the model need not be allowed to read this.
            return None
        return kept if kept.model == saved.manifest.fingerprint else None

    def store(self, dictionary: Dictionary, out: Location) -> None:
        discard_linker(out)
        dictionary.store(out / FOLDER)
        self.write(out / FOLDER / RECORD)

    @property
    def assumed(self) -> str:
        return f"its {self.split} top1 of {self.top1:.1%} assumed {self.described}"


def folder_beside(saved: SavedModel) -> Location:
    assert saved.folder is not None
    return saved.folder.parent / FOLDER


def discard_linker(out: Location) -> None:
    if (out / FOLDER / RECORD).exists():
        for name in ENTRIES:
            (out / FOLDER / name).delete()
