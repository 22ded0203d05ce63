"""Finds the place of a user's `path`, which is in the cache if that is a web address."""

import time
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from keblm_ray.config.settings import Settings
from keblm_ray.errors import InputError, without_secrets
from keblm_ray.sources.reading.files import glob_root
from keblm_ray.store import Location
from keblm_ray.store.addresses import Address, is_address
from keblm_ray.store.downloads import downloads_folder, find_kept
from keblm_ray.store.location import KEPT_FILE

S = TypeVar("S", bound=Settings)

SECONDS_BETWEEN_REQUESTS = 60
"""A command looks for its files many times, and a service at each call. The server is spared."""

_recent: dict[tuple[Address, str, str], tuple[float, Location]] = {}


def locate(path: str, sha256: str | None = None, base: Path = Path()) -> Location:
    """Returns where to read a path, a URI or an address. A file must have `sha256`, if given."""
    if is_address(path):
        address = Address.of(path)
        file = _downloaded(address, sha256)
        return file / address.inside if address.inside else file
    location = Location.of(path, base)
    if sha256 and (file := glob_root(location)).exists():
        if not file.is_file():
            raise InputError(f"sha256 is for one file or one archive, and {file} is a folder.")
        if (found := _digest(file, file.stamp())) != sha256:
            raise InputError(f"{file} has the SHA-256 {found}, where sha256 says {sha256}.")
    return location


def pinned(settings: S) -> S:
    """Returns a source or a task as it may be stored, with no secret in any address.

    In place of those it has the file's checksum, by which the cache finds that file.
    """
    values = dict(settings)
    inner = {key: pinned(value) for key, value in values.items() if isinstance(value, Settings)}
    changes: dict[str, object] = {key: new for key, new in inner.items() if new is not values[key]}
    path = values["path"] if "sha256" in values else ""
    if is_address(path) and path != without_secrets(path):
        [sha256] = KEPT_FILE.findall(locate(path, values["sha256"]).path)
        changes |= {"path": without_secrets(path), "sha256": sha256}
    return settings.model_copy(update=changes) if changes else settings


def forget_addresses() -> None:
    """Makes the next use of each address ask its server whether the file has changed."""
    _recent.clear()


def _downloaded(address: Address, sha256: str | None) -> Location:
    key = address, sha256 or "", str(downloads_folder())
    asked, file = _recent.get(key, (0, None))
    if file and time.monotonic() - asked < SECONDS_BETWEEN_REQUESTS and file.is_file():
        return file
    if not (sha256 and (file := find_kept(sha256, address.name))):
        from keblm_ray.sources.reading.downloading import download  # It imports requests.

        file = download(address, sha256)
    _recent[key] = time.monotonic(), file
    return file


@lru_cache(maxsize=64)
def _digest(file: Location, stamp: tuple[int, int]) -> str:
    return file.digest()
