"""Reads the formats with one example in each record: tables, BioSyn and PubMedQA."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from keblm_ray.errors import InputError
from keblm_ray.linking.ids import concept_ids
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.objects import read_json
from keblm_ray.sources.reading.records import (
    TABLE_NAMES,
    NoHeaderError,
    Records,
    TableKeys,
    column_positions,
    filtered_rows,
    open_records,
)
from keblm_ray.sources.reading.sheets import ROUNDED_ID, ROUNDED_ID_ADVICE
from keblm_ray.tasks.examples import Mention, Pair, RatedPair
from keblm_ray.tasks.formats import WHAT_WE_TAKE, SplitFiles, usagi

Columns = dict[Any, str | int]
MEDNLI: Columns = {"id": "pairID", "label": "gold_label"}
COMETA: Columns = {"mention": "Term", "concept_id": "General SNOMED ID"}
PUBMEDQA_ALL, PUBMEDQA_TEST = "ori_pqal.json", "test_ground_truth.json"
OPTIONAL = ("id", "doc_id")
NUMBER = r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?"


def read_pairs(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[Pair]:
    for id, document, cells in _rows(files, ["sentence1", "sentence2", "label"], columns, keys):
        yield Pair(id, document, *cells)


def read_mentions(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[Mention]:
    if exports := usagi.open_exports(files.checked(*TABLE_NAMES), columns, keys):
        yield from usagi.read_usagi(exports, keys, files.tally)
        return
    for id, document, (text, concepts) in _rows(files, ["mention", "concept_id"], columns, keys):
        yield Mention(id, document, tuple(text.split("|")), concept_ids(concepts), id_cell=concepts)


def read_ratings(files: SplitFiles, columns: Columns, keys: TableKeys) -> Iterator[RatedPair]:
    """Makes each pair a document, in either order, so that none is in both dev and test."""
    for id, _, (first, second, rating) in _rows(files, ["text1", "text2", "rating"], columns, keys):
        document = "\t".join(sorted([first.lower(), second.lower()]))
        yield RatedPair(id, document, first, second, float(rating.replace(",", ".")))


def _rows(
    files: SplitFiles, ours: list[str], columns: Columns, keys: TableKeys
) -> Iterator[tuple[str, str, list[str]]]:
    """Yields each row's id, document and cells. Without `doc_id`, a row is its own document."""
    theirs = {name: str(columns.get(name, name)) for name in (*ours, *OPTIONAL)}
    for file in files.checked(*TABLE_NAMES):
        records = _open_table(file, ours, columns, keys)
        present = {name: column for name, column in theirs.items() if records.has(column)}
        rows = filtered_rows(
            records, list(present.values()), [theirs[name] for name in ours[:-1]], keys
        )
        for place, (number, items) in enumerate(rows, start=1):
            if items is None:
                files.tally.drop("where or unless leaves it out")
                continue
            if not any(items[theirs[name]] for name in ours):  # As for a Series' missing value.
                files.tally.drop("empty row")
                continue
            cells = {name: "|".join(items[column]) for name, column in present.items()}
            for name, column in present.items():
                if problem := _cell_problem(name, items[column], is_needed=name in ours):
                    title = f"column {column}" if column.isdecimal() else column
                    raise records.error(number, f"{title} {problem}")
            id = cells.get("id") or f"{file.plain_name}:{place}"
            yield id, cells.get("doc_id") or id, [cells[name] for name in ours]


def _open_table(file: InputFile, ours: list[str], columns: Columns, keys: TableKeys) -> Records:
    needed = [str(columns.get(name, name)) for name in ours]
    required = needed + [str(columns[name]) for name in OPTIONAL if name in columns]
    required += keys.filter_columns
    try:
        records = open_records(
            file,
            needed,
            optional=[*required, *OPTIONAL],
            keys=keys,
            positions=column_positions(columns.values()),
        )
    except NoHeaderError:
        records = None
    if records is None or not records.has(*required):
        raise file.error(
            f"needs the columns {', '.join(required)}. Give the names of yours, or without a "
            f"header their positions, under the key columns, as in columns: {{{ours[0]}: text}} "
            f"or {{{', '.join(f'{name}: {at}' for at, name in enumerate(ours, start=1))}}}"
            + (f". For a tool's export, leave out format. {WHAT_WE_TAKE}" * ("mention" in ours))
        )
    return records


def _cell_problem(name: str, items: list[str], is_needed: bool) -> str | None:
    if name == "concept_id":  # It may list several, or none.
        is_rounded = any(re.match(ROUNDED_ID, id) for id in items)
        return (
            f"has an id that a spreadsheet has rounded. {ROUNDED_ID_ADVICE}" if is_rounded else None
        )
    if len(items) > 1:
        return "is a list. Give each of its items a row"
    if name == "rating" and items and not re.fullmatch(NUMBER, items[0]):
        return "is not a number such as 3, 2.5 or 2,5"
    return "is empty" if is_needed and not items else None


def read_biosyn(files: SplitFiles) -> Iterator[Mention]:
    for file in files.named(r".*\.concept"):
        for number, line in enumerate(file.lines(), start=1):
            if not line.strip():
                continue
            cells = line.strip().split("||")
            if len(cells) != 5:
                raise file.line_error(number, "expected PMID||start|end||type||mention||id")
            document, _, _, text, concepts = cells
            id, parts = f"{file.plain_name}:{number}", tuple(text.split("|"))
            yield Mention(id, document, parts, concept_ids(concepts), id_cell=concepts)


def read_pubmedqa(files: SplitFiles, is_test: bool) -> list[Pair]:
    """Reads PubMedQA's questions, but never the long answer, which gives the label away.

    The published folder, or one of its two files, gives the test questions or the others. Any other
    file in their layout is read whole.
    """
    first, *others = files.named(PUBMEDQA_ALL)
    if not others and not first.is_named(f"{PUBMEDQA_ALL}|{PUBMEDQA_TEST}"):
        return _pubmedqa_pairs(first)
    is_file = files.location.name == first.name
    folder = replace(files, path=first.folder, sha256=None) if is_file else files
    test_ids = _by_pmid(folder.named(PUBMEDQA_TEST)[0])
    questions = _pubmedqa_pairs(folder.named(PUBMEDQA_ALL)[0])
    return [pair for pair in questions if (pair.id in test_ids) == is_test]


def _pubmedqa_pairs(file: InputFile) -> list[Pair]:
    pairs = []
    for pmid, entry in _by_pmid(file).items():
        match entry:
            case {
                "QUESTION": str(question),
                "CONTEXTS": [*contexts],
                "final_decision": str(label),
            } if all(isinstance(text, str) for text in contexts):
                pairs.append(Pair(pmid, pmid, question, " ".join(contexts), label))
            case _:
                raise InputError(f"{file}: {pmid} needs QUESTION, CONTEXTS and final_decision.")
    return pairs


def _by_pmid(file: InputFile) -> dict[str, Any]:
    content = read_json(file)
    if not isinstance(content, dict):
        raise file.error("should be one JSON object, with PMIDs as its keys")
    return content
