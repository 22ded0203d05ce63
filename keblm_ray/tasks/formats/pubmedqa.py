"""PubMedQA's labelled questions. The long answer gives the label away, and is never read."""

import json
from typing import Any

from keblm_ray.errors import InputError
from keblm_ray.sources.files import find_files, open_plain, plain_name
from keblm_ray.store import Location
from keblm_ray.tasks.examples import Pair

WHOLE, TEST_IDS = "ori_pqal.json", "test_ground_truth.json"


def read_questions(path: str, is_test: bool) -> list[Pair]:
    """The published folder, or one of its two files, gives the test questions or the others.

    Any other file in their layout is read whole.
    """
    place = Location.of(path)
    if place.is_file() and plain_name(place).lower() not in (WHOLE, TEST_IDS):
        return _read(place)
    folder = str(place.parent if place.is_file() else place)
    test_ids = _object(find_files(folder, TEST_IDS)[0])
    questions = _read(find_files(folder, WHOLE)[0])
    return [each for each in questions if (each.id in test_ids) == is_test]


def _read(file: Location) -> list[Pair]:
    pairs = []
    for pmid, entry in _object(file).items():
        match entry:
            case {
                "QUESTION": str(question),
                "CONTEXTS": [*contexts],
                "final_decision": str(label),
            } if all(isinstance(each, str) for each in contexts):
                pairs.append(Pair(pmid, pmid, question, " ".join(contexts), label))
            case _:
                raise InputError(f"{file}: {pmid} needs QUESTION, CONTEXTS and final_decision.")
    return pairs


def _object(file: Location) -> dict[str, Any]:
    try:
        with open_plain(file) as stream:
            content = json.loads(stream.read())
    except (ValueError, OSError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should be one JSON object, with PMIDs as its keys.")
    return content
