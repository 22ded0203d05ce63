"""JSON, whole or a value on each line. Numbers stay as they are written, since they are ids."""

import json
from collections.abc import Iterator

from keblm_ray.reading.files import InputFile

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_VALID = "of valid text and not deeply nested"


def read_json(file: InputFile) -> object:
    try:
        return _decode("".join(file.lines(limit=None)))
    except json.JSONDecodeError as error:
        advice = ". With an object on each line, its name should end in .jsonl"
        problem = f"this is not valid JSON: {error.msg}{advice if 'Extra' in error.msg else ''}"
        raise file.line_error(error.lineno, problem) from None
    except (ValueError, RecursionError):
        raise file.error(f"should be JSON {_VALID}") from None


def json_lines(file: InputFile, advice: str = "") -> Iterator[tuple[int, dict[str, object]]]:
    """Each object, and the number of its line."""
    for number, line in enumerate(file.lines(), start=1):
        if not line.strip():
            continue
        try:
            value = _decode(line)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise file.line_error(number, f"expected one whole JSON object, {_VALID}{advice}")
        yield number, value


def first_character(file: InputFile) -> str:
    """Other than white space."""
    return next(filter(None, map(str.lstrip, file.lines(limit=None))), "")[:1]


def _decode(text: str) -> object:
    value = _DECODER.decode(text)
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair is no character.
    return value
