"""PubMedQA's labelled questions. The long answer gives the label away, and is never read."""

from dataclasses import replace
from typing import Any

from keblm_ray.errors import InputError
from keblm_ray.reading.files import InputFile
from keblm_ray.reading.json_files import read_json
from keblm_ray.tasks.examples import Pair
from keblm_ray.tasks.formats.splits import SplitFiles

WHOLE, TEST_IDS = "ori_pqal.json", "test_ground_truth.json"


def read_questions(files: SplitFiles, is_test: bool) -> list[Pair]:
    """The published folder, or one of its two files, gives the test questions or the others.

    Any other file in their layout is read whole.
    """
    first, *others = files.named(WHOLE)
    if not others and not first.is_named(f"{WHOLE}|{TEST_IDS}"):
        return _read(first)
    is_file = files.path.endswith(first.name)
    folder = replace(files, path=first.folder) if is_file else files
    test_ids = _object(folder.named(TEST_IDS)[0])
    questions = _read(folder.named(WHOLE)[0])
    return [each for each in questions if (each.id in test_ids) == is_test]


def _read(file: InputFile) -> list[Pair]:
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


def _object(file: InputFile) -> dict[str, Any]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise file.error("should be one JSON object, with PMIDs as its keys")
    return content
