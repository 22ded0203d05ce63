"""Lists the files of a user's folder, where links may dangle, loop or lead to a file twice."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from keblm_ray.store import Location

warn_once = cache(logging.getLogger(__name__).warning)
"""A command looks for its files several times, and should warn of each only once."""

HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/)")
"""Besides hidden files, Excel and macOS leave others beside a file."""


def visible_files(folder: Location) -> list[Location]:
    """Returns the files below a folder, and its dangling links, which pyarrow would leave out."""
    names = _walk(Path(folder.path), "", frozenset()) if folder.is_local else folder.files()
    return [folder / name for name in sorted(names) if not HIDDEN.search(name)]


def is_dangling(file: Location) -> bool:
    return file.is_local and os.path.islink(file.path) and not os.path.exists(file.path)  # noqa: PTH110, PTH114


def second_names(files: Iterable[Location]) -> dict[Location, str]:
    """Finds the paths that lead through a link to another of the files, and names that other.

    Two links to a file that is not among them are two files, as DVC stores equal files.
    """
    real_folder = cache(os.path.realpath)
    first, second = dict[str, Location](), dict[Location, str]()
    entries = {
        file: f"{real_folder(file.parent.path)}/{file.name}" for file in files if file.is_local
    }
    for file in sorted(entries, key=lambda file: entries[file] != file.path):
        if first.setdefault(entries[file], file) is not file:
            second[file] = first[entries[file]].path
    for entry, file in first.items():
        if Path(entry).is_symlink() and (target := os.path.realpath(entry)) in first:
            second[file] = first[target].path
    return second


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Follows each link to a folder, unless it leads back into one of the real folders `above`."""
    above |= {folder.resolve()}
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    for entry in entries:
        path = folder / entry.name
        if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():  # noqa: PTH110
            yield prefix + entry.name
        elif entry.is_dir() and any(inner.is_relative_to(path.resolve()) for inner in above):
            warn_once(f"Passed over {path}, a link to a folder above it.")
        elif entry.is_dir():
            yield from _walk(path, f"{prefix}{entry.name}/", above)
