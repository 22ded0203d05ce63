"""Examples as rows of CSV, TSV, JSON Lines or Parquet. MedNLI and COMETA are such tables."""

from collections.abc import Iterator, Mapping

from keblm_ray.errors import InputError
from keblm_ray.linking.ids import concept_ids
from keblm_ray.sources.delimited import NoHeader
from keblm_ray.sources.files import find_files, plain_name
from keblm_ray.sources.records import open_records
from keblm_ray.sources.table import Table
from keblm_ray.tasks.examples import Mention, Pair

MEDNLI = {"id": "pairID", "label": "gold_label"}
COMETA = {"mention": "Term", "concept_id": "General SNOMED ID"}


def read_pairs(path: str, columns: Mapping[str, str]) -> Iterator[Pair]:
    rows = _rows(path, ["sentence1", "sentence2", "label"], columns)
    for id, document, (first, second, label) in rows:
        yield Pair(id, document, first, second, label)


def read_mentions(path: str, columns: Mapping[str, str]) -> Iterator[Mention]:
    for id, document, (text, concepts) in _rows(path, ["mention", "concept_id"], columns):
        yield Mention(id, document, tuple(text.split("|")), concept_ids(concepts), id_cell=concepts)


def _rows(
    path: str, ours: list[str], columns: Mapping[str, str]
) -> Iterator[tuple[str, str, list[str]]]:
    """Each row's id, its document, and its cells. Without those two columns, it is its own."""
    needed = [columns.get(name, name) for name in ours]
    id, document = (columns.get(name, name) for name in ("id", "doc_id"))
    required = needed + [columns[name] for name in ("id", "doc_id") if name in columns]
    concepts = columns.get("concept_id", "concept_id")
    for file in find_files(path, Table.file_names):
        try:
            records = open_records(file, needed, lists=[concepts])
        except NoHeader:
            records = None
        if records is None or not records.has(*required):
            raise InputError(
                f"{file} needs the columns {', '.join(required)}. If yours have other names, give "
                f"them under the key columns, as in columns: {{{ours[0]}: text}}."
            )
        names = needed + [name for name in (id, document) if records.has(name)]
        for row, (number, cells) in enumerate(records.rows(names, prose=needed[:-1]), start=1):
            cell = dict(zip(names, cells, strict=True))
            if empty := [name for name in needed if not cell[name] and name != concepts]:
                unit = getattr(records, "unit", "line")
                raise InputError(f"{file}, {unit} {number}: {empty[0]} is empty.")
            own = cell.get(id) or f"{plain_name(file)}:{row}"
            yield own, cell.get(document) or own, cells[: len(needed)]
