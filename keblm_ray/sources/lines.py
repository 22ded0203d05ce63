"""The lines of a text file, plain or compressed."""

import io
from collections.abc import Iterator

from keblm_ray.errors import InputError
from keblm_ray.sources.files import open_plain
from keblm_ray.storage import Location

MAX_LINE = 1_000_000
"""Characters. The longest lines of real ontologies have a few thousand."""


def read_lines(file: Location) -> Iterator[str]:
    """Yield each line with its ending. Errors name the place, and never quote the text."""
    number = 0
    try:
        with io.TextIOWrapper(open_plain(file), encoding="utf-8-sig") as text:
            while line := text.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise line_error(file, number, f"longer than {MAX_LINE:,} characters")
                yield line
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read past line {number}: {error}") from None


def line_error(file: Location, number: int, problem: str) -> InputError:
    return InputError(f"{file}, line {number}: {problem}.")
