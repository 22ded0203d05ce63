"""From a source's `path` to its files, and from a file to its lines and its signature."""

import hashlib
import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa
from fsspec.utils import glob_translate

from keblm_ray.errors import InputError
from keblm_ray.store import Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
HASHED_WHOLE = 64 << 20
END = 64 << 10
MAX_LINE = 1_000_000
"""Characters. The longest lines of real ontologies have a few thousand."""


def find_files(path: str, names: str) -> list[Location]:
    """The file at `path`, or those of a folder or a glob whose names match the pattern `names`.

    A folder is searched to any depth. Files are in the order of their names, whatever their folder.
    """
    target = Location.of(path)
    if target.is_file():
        return [target]
    if target.exists():
        found = [target / name for name in target.files() if "/." not in f"/{name}"]
    elif not (found := _glob(target)):
        raise InputError(f"{target} does not exist.")
    # Mirrors keep checksums and notes beside their data.
    wanted = [file for file in found if re.fullmatch(names, plain_name(file), re.IGNORECASE)]
    if not wanted:
        raise InputError(f"{target} has no file whose name fits this format: {names}")
    return sorted(wanted, key=lambda file: (file.name, file.path))


def plain_name(file: Location) -> str:
    """`x.xml.gz` is `x.xml`."""
    name = PurePosixPath(file.name)
    return name.stem if name.suffix.lower() in COMPRESSIONS else file.name


def suffix_of(file: Location) -> str:
    """`x.CSV.gz` has `.csv`."""
    return PurePosixPath(plain_name(file)).suffix.lower()


def open_plain(file: Location) -> pa.NativeFile:
    return file.filesystem.open_input_stream(file.path, compression=_compression(file))


def read_lines(
    file: Location, limit: int | None = MAX_LINE, newline: str | None = None
) -> Iterator[str]:
    """Each line with its ending. Errors name the place, and never quote the text."""
    try:
        stream = open_plain(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error}") from None
    yield from decode_lines(stream, str(file), limit, newline)


def decode_lines(
    stream: IO[bytes], name: str, limit: int | None, newline: str | None
) -> Iterator[str]:
    number = 0
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig", newline=newline) as text:
            while line := text.readline(limit + 1 if limit else -1):
                number += 1
                if limit and len(line) > limit:
                    raise line_error(name, number, f"longer than {limit:,} characters")
                yield line
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read past line {number}: {error}") from None


def line_error(file: Location | str, number: int, problem: str) -> InputError:
    return InputError(f"{file}, line {number}: {problem}.")


def signature(file: Location) -> str:
    """Changes when the content does, and takes no longer for a corpus than for an ontology.

    A small file is hashed whole. A gzip file ends with a checksum of its content, so its size and
    its two ends are enough. For any other large file, the time of its last change counts too.
    """
    info, is_gzip = file.filesystem.get_file_info(file.path), _compression(file) == "gzip"
    if info.size <= (END if is_gzip else HASHED_WHOLE):
        return file.digest()
    with file.filesystem.open_input_file(file.path) as stream:
        ends = stream.read_at(END, 0) + stream.read_at(END, info.size - END)
    facts = f"{info.size} {None if is_gzip else info.mtime_ns}"
    return hashlib.sha256(facts.encode() + ends).hexdigest()


def _compression(file: Location) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(file.name).suffix.lower())


def _glob(pattern: Location) -> list[Location]:
    root = pattern
    while re.search(r"[*?\[]", root.path) and not root.exists():
        root = root.parent
    if root == pattern or root.is_file():
        return []
    matches = re.compile(glob_translate(pattern.path[len(root.path) + 1 :])).match
    return [root / name for name in root.files() if matches(name) and "/." not in f"/{name}"]
