"""Keeps downloaded files in the cache, as `downloads/SHA256/NAME`, and copies them for a cluster.

A file in such a folder is known by that checksum, wherever the folder lies (see `Location.stamp`).
So the same bytes are the same source, on any machine and from any address.
"""

import logging
from functools import partial

from keblm_ray.store.hashing import fingerprint
from keblm_ray.store.location import KEPT_FILE, Location, cache_folder
from keblm_ray.store.transfers import best_effort

log = logging.getLogger(__name__)


def downloads_folder() -> Location:
    return cache_folder() / "downloads"


def kept_folder(sha256: str) -> Location:
    return downloads_folder() / sha256


def keep(file: Location, sha256: str, name: str) -> Location:
    """Moves a file of the cache, whose checksum is known, to its place."""
    kept = kept_folder(sha256) / name
    if file.is_local:
        file.move_to(kept)
    else:
        file.copy_file_to(kept)
        file.delete()
    _mark_as_checked(kept)
    return kept


def find_kept(sha256: str, name: str | None) -> Location | None:
    """Returns the file with this checksum and, if given, this name, unless it has been altered."""
    folder = kept_folder(sha256)
    name = name or next(iter(folder.files()), None)
    if not name or not (file := folder / name).is_file():
        return None
    mark = _mark(file)
    if not (mark.is_file() and mark.read_bytes() == str(file.size_and_time()).encode()):
        if file.digest() != sha256:
            return None
        best_effort(partial(_mark_as_checked, file))
    return file


def is_kept_here(path: Location) -> bool:
    """Tells whether a path is, or leads into, a file that only this machine may have."""
    return path.is_local and bool(KEPT_FILE.search(path.path))


def copy_kept(path: Location, folder: Location) -> Location:
    """Copies a kept file below `folder` once, and returns what `path` is there.

    Any other path is returned as it is.
    """
    if not (path.is_local and (found := KEPT_FILE.search(path.path))):
        return path
    file, copy = Location.of(path.path[: found.end()]), folder / found[0]
    if not copy.is_file() or copy.stamp() != file.stamp():
        log.info(f"Copying {file.name} to where all nodes can read it.")
        file.copy_file_to(copy)
    return folder / path.path[found.start() :]


def _mark(file: Location) -> Location:
    """This holds the file's size and time when it was last hashed, which may take a minute."""
    return downloads_folder() / f"checked/{fingerprint(file.parent.name, file.name)}"


def _mark_as_checked(file: Location) -> None:
    _mark(file).write_bytes(str(file.size_and_time()).encode())
