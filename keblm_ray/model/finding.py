"""Finds out what kind of model a name stands for, without torch and without reading any weight."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import ARCHITECTURES
from keblm_ray.model.manifest import MANIFEST, Manifest
from keblm_ray.store import Location


@dataclass(frozen=True)
class ModelFolder:
    """Points to a model that keblm-ray has written."""

    folder: Location
    manifest: Manifest

    @classmethod
    def find(cls, root: Location) -> Self | None:
        """Returns the model of a run or a fine-tuning, or `root` itself if that is one."""
        for folder in (root, root / "model"):
            if manifest := Manifest.find(folder / MANIFEST):
                return cls(folder, manifest)
        return None


@dataclass(frozen=True)
class FoundModel:
    """Remembers a model whose weights are read later, perhaps from another working folder."""

    path: str
    model_folder: ModelFolder | None
    """A plain Hugging Face encoder has none."""

    def is_still(self, now: ModelFolder | None) -> bool:
        """Says whether what is at the path `now` has the weights that it had."""
        before, after = (
            model and (model.manifest.fingerprint, model.manifest.checksums)
            for model in (self.model_folder, now)
        )
        return before == after


def find_model(name: str) -> FoundModel | None:
    """Returns None if only loading can tell what the name stands for, or what is wrong with it."""
    with suppress(InputError, OSError):
        root = Location.of(name)
        if (folder := ModelFolder.find(root)) or _is_plain_encoder(name):
            return FoundModel(root.uri if root.is_local and root.exists() else name, folder)
    return None


def _is_plain_encoder(name: str) -> bool:
    """Says whether a folder, or a name on the hub, has a backbone of an architecture we know."""
    from keblm_ray.model import hub  # Its import takes longer than matching a few notes.

    if "://" not in name and (file := hub.find_file(name, "config.json")):
        with suppress(ValueError, LookupError, TypeError):
            return json.loads(file.read_bytes())["model_type"] in ARCHITECTURES
    return False
