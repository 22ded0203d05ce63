"""Works out who must not read a copy of the user's files, because they cannot read those files."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

OTHERS, GROUP_AND_OTHERS = 0o007, 0o077
"""These are permissions to withhold, as in a umask."""


def umask_for_copy(copy: Path, originals: Iterable[Path]) -> int:
    """Returns the permissions that `copy` must lack, to be no more readable than any original.

    A folder that holds both protects both alike, so only an original's other folders count.
    """
    existing = next(path for path in (copy, *copy.parents) if path.exists())
    # A new file gets its maker's group, or its folder's if the folder says so.
    is_inherited = existing == copy or existing.stat().st_mode & stat.S_ISGID
    group = existing.stat().st_gid if is_inherited else os.getegid()

    @cache
    def of_folder(folder: Path) -> int:
        if folder in copy.parents:
            return 0
        return _umask_like(folder, stat.S_IXOTH, group) | of_folder(folder.parent)

    umask = 0
    for original in originals:
        with suppress(OSError):  # Its reader will say what is wrong with it.
            folder = (original.resolve() if original.is_symlink() else original).parent
            umask |= _umask_like(original, stat.S_IROTH, group) | of_folder(folder)
        if umask == GROUP_AND_OTHERS:
            break
    return umask


def _umask_like(path: Path, needed: int, group: int) -> int:
    """Returns the umask that keeps out whoever lacks the bit `needed` of `path`'s permissions."""
    status = path.stat()
    has_group, have_others = (status.st_mode >> 3) & needed, status.st_mode & needed
    if has_group and have_others:
        return 0
    return OTHERS if has_group and status.st_gid == group else GROUP_AND_OTHERS


def withhold(file: Path | int, umask: int) -> None:
    """Takes permissions from a path or an open file, if it has any of them."""
    mode = stat.S_IMODE(os.stat(file).st_mode)  # noqa: PTH116
    if mode & umask:
        with suppress(PermissionError):  # Not every disk has permissions.
            os.chmod(file, mode & ~umask)  # noqa: PTH101
