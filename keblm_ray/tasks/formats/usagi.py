"""Reads the files of Usagi, OHDSI's tool for mapping a site's codes to OMOP's concepts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keblm_ray.linking.ids import concept_ids
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import (
    NoHeaderError,
    Records,
    TableKeys,
    filtered_rows,
    open_records,
)
from keblm_ray.sources.reading.sheets import normalize_title
from keblm_ray.sources.tables import Tally
from keblm_ray.tasks.examples import Mention

STATUS, KIND = "mappingStatus", "mappingType"
APPROVED = "APPROVED"
NOT_APPROVED = (
    "UNCHECKED",
    "AUTO_MAPPED",
    "AUTO_MAPPED_TO_1",
    "INVALID_TARGET",
    "FLAGGED",
    "IGNORED",
)
MAPS_TO = ("MAPS_TO", "EVENT")
"""Older releases have the second. The other kinds of row give a value or a unit."""


class Layout(NamedTuple):
    code: str
    name: str
    concept: str


LAYOUTS = (
    Layout("sourceCode", "sourceName", "conceptId"),
    Layout("sourceCode", "sourceName", "targetConceptId"),
    Layout("source_code", "source_code_description", "target_concept_id"),
)
"""These are the saved file, the export for review, and the export as `source_to_concept_map`."""


class Export(NamedTuple):
    file: InputFile
    records: Records
    layout: Layout


def open_exports(
    files: list[InputFile], columns: Mapping[str, str | int], keys: TableKeys
) -> list[Export]:
    """Opens the files if all are Usagi's, and `columns` asks for nothing but a name and its id."""
    asked, exports = {ours: normalize_title(str(title)) for ours, title in columns.items()}, []
    layouts = [
        layout
        for layout in LAYOUTS
        if asked.items()
        <= {
            ("mention", normalize_title(layout.name)),
            ("concept_id", normalize_title(layout.concept)),
        }
    ]
    for file in files if layouts else ():
        optional = ["mention", STATUS, KIND, *keys.filter_columns]
        try:
            records = open_records(file, *layouts, optional=optional, keys=keys)
        except NoHeaderError:
            return []
        fitting = [layout for layout in layouts if records.has(*layout, *keys.filter_columns)]
        if not fitting or (records.has("mention") and "mention" not in columns):
            return []
        exports.append(Export(file, records, fitting[0]))
    return exports


def read_usagi(exports: list[Export], keys: TableKeys, tally: Tally) -> Iterator[Mention]:
    """Yields a mention for each source code. One with several concepts has a row for each."""
    for export in exports:
        rows = defaultdict(list)
        for place, code, name, concept in _approved_rows(export, keys, tally):
            rows[code, name].append((place, concept))
        for (_, name), targets in rows.items():
            id = f"{export.file.plain_name}:{targets[0][0]}"
            cell = "|".join(dict.fromkeys(concept for _, concept in targets))
            yield Mention(id, id, tuple(name.split("|")), concept_ids(cell), id_cell=cell)


def _approved_rows(
    export: Export, keys: TableKeys, tally: Tally
) -> Iterator[tuple[int, str, str, str]]:
    """Leaves out Usagi's own suggestions, unless `where` or `unless` chooses by that column."""
    _, records, layout = export
    chosen = set(map(normalize_title, keys.filter_columns))
    checked = [c for c in (STATUS, KIND) if records.has(c) and normalize_title(c) not in chosen]
    rows = filtered_rows(records, [*layout, *checked], [layout.name], keys)
    for place, (_, items) in enumerate(rows, start=1):
        if items is None:
            tally.drop("where or unless leaves it out")
            continue
        cells = {column: "|".join(items[column]) for column in (*layout, *checked)}
        if (status := cells.get(STATUS, APPROVED).upper()) not in (APPROVED, *NOT_APPROVED):
            tally.suspect(f"row whose {STATUS} is none of Usagi's")
        elif status != APPROVED:
            tally.drop(f"row whose {STATUS} is not APPROVED")
        elif (cells.get(KIND) or MAPS_TO[0]).upper() not in MAPS_TO:
            tally.drop(f"row whose {KIND} is not MAPS_TO")
        elif not cells[layout.name]:
            tally.suspect("code without a name")
        else:
            concept = cells[layout.concept].removesuffix(".0")  # pandas may have saved it again.
            yield place, cells[layout.code], cells[layout.name], concept
