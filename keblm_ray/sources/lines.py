"""The lines of a text file, plain or compressed."""

import io
from collections.abc import Iterator
from typing import IO

from keblm_ray.errors import InputError
from keblm_ray.sources.files import open_plain
from keblm_ray.storage import Location

MAX_LINE = 1_000_000
"""Characters. The longest lines of real ontologies have a few thousand."""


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
