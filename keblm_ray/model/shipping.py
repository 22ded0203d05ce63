"""Bringing a backbone that is not on the hub to the driver, and from there to every node."""

import atexit
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import Field

from keblm_ray.errors import InputError
from keblm_ray.model.backbone import SUFFIXES, Backbone
from keblm_ray.model.pooling import copy_pooling
from keblm_ray.model.remembered import find_plain_backbone
from keblm_ray.store import Location, Record
from keblm_ray.store.checksums import Checksums, checksums_of, damaged


class _Copy(Record):
    checksums: Checksums = Field({})


def open_backbone(name: str, revision: str | None, plain: bool = False) -> Backbone:
    """From a name on the hub, a folder, or a folder's URI."""
    return _fetch(name, plain) if "://" in name else _find(name, revision, plain)


def _find(name: str, revision: str | None, plain: bool) -> Backbone:
    if plain:
        return find_plain_backbone(name, revision)
    from keblm_ray.model.loading import find_backbone  # Only now: it imports transformers.

    return find_backbone(name, revision)


def _fetch(uri: str, plain: bool) -> Backbone:
    """The libraries read only local folders. This one lasts as long as the process."""
    source, scratch = Location.of(uri), TemporaryDirectory(prefix="keblm-")
    atexit.register(scratch.cleanup)
    folder = Location.of(scratch.name) / source.name
    try:
        names = [name for name in source.files() if "/" not in name and name.endswith(SUFFIXES)]
        if "config.json" not in names:
            raise InputError(f"backbone: {source} is not a model folder: it has no config.json.")
        for name in names:
            (folder / name).write_bytes((source / name).read_bytes())
        copy_pooling(source, folder)
    except OSError as error:
        raise InputError(f"backbone: {source} cannot be read: {error}") from None
    try:
        return _find(folder.path, None, plain)
    except InputError as error:
        raise InputError(str(error).replace(folder.path, str(source))) from None


def share_backbone(backbone: Backbone) -> None:
    """Store the copy that workers then load, in place of a folder that only the driver has."""
    if not (copy := backbone.copy):
        return
    stored = _Copy.find_whole(copy / "copy.json")
    if not stored or damaged(copy, stored.checksums):
        from keblm_ray.model.loading import export_backbone  # Only now: it imports transformers.

        (copy / "copy.json").delete()
        with copy.uploading() as local:
            export_backbone(Path(backbone.name), local)
        _Copy(checksums=checksums_of(copy, copy.files())).write(copy / "copy.json")
