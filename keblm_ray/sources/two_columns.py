"""Reads a plain dictionary, which has an id and a name on each line, with a header or without.

The id comes first, unless a header says otherwise. Where it is not clear whether a line is the
header, or which separator the file has, the file is refused, and `format: table` reads it.
"""

import re
from contextlib import suppress
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import NOT_NOTES, InputFile
from keblm_ray.sources.reading.records import (
    NoHeaderError,
    best_grids,
    count_filled,
    count_title_lines,
    is_code,
    is_word_above_codes,
)
from keblm_ray.sources.reading.sheets import Grid, Row, Sheet
from keblm_ray.sources.table import doubt_converted_cells
from keblm_ray.sources.tables import SYNONYM, RawRows

COLUMNS = ["concept_id", "name"]
_ID_TITLE = re.compile(
    r"\D*(?:(?i:(?:\b|_)(?:concept_?)?(?:id|code|cui|identifier))|[a-z]I[Dd])"
    r"|(?i:concept|key|icd[-_ ]?(?:9|1[01])[-_ ]?(?:cm|pcs)?[-_ ]?(?:code)?)"
)
_NAME_TITLE = re.compile(
    r"(?i)((preferred|concept|long|short)[ _]?)?(name|term|label|synonym|title|text|description)s?"
)
_FIXED_WIDTH = re.compile(r"\S*\d\S*( {2,}\S| [A-Z][a-z]+ \w)")
"""This matches a code and a name that a comma further on has made one cell."""
_ADVICE = (
    "Title its columns concept_id and name. Or name them with the key columns, as in "
    "columns.concept_id=code, or number them, as in columns.concept_id=1 with header=true or false"
)


class TwoColumns(Source):
    tables = ("names",)
    file_names = (rf"{NOT_NOTES}.*\.(csv|tsv|txt)", r".*\.xlsx")
    version = 3
    correction = (
        "Version 1 read a header such as ICD10 as a concept. Version 2 could take one of the first "
        "rows for a header, and chose between two separators that split a file equally well."
    )

    format: Literal["two-column"] = "two-column"
    namespace: Name = "table"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        for _, (id, name) in _open(file).rows(COLUMNS):
            rows.tally.records += 1
            doubt_converted_cells(id, name, rows.tally)
            rows.add_text("names", id, name if id else "", SYNONYM)


def _open(file: InputFile) -> Sheet:
    grid, pairs = _first_pairs(file)
    sheet = Sheet(grid, count_title_lines(grid, 2), COLUMNS)
    first, second = ([cells[place] for _, cells in pairs] for place in (0, 1))
    for row, (line, cells) in enumerate(pairs[:3]):  # A title above the header may have two cells.
        is_below_codes = any(map(is_code, first[:row]))
        for ids, names, titles in (first, second, COLUMNS), (second, first, COLUMNS[::-1]):
            if _is_header(ids[row:], names[row]):
                if is_below_codes:
                    raise sheet.error(line, f"this looks like a header, below a row. {_ADVICE}")
                return Sheet(grid, line, titles)
        is_like_next = is_code(cells[0]) and _shape(cells[0]) in map(_shape, first[row + 1 :])
        if any(map(_NAME_TITLE.fullmatch, cells)) and not (is_below_codes or is_like_next):
            raise sheet.error(line, f"this may be a header or a row. {_ADVICE}")
    if is_word_above_codes(row[0] for row in grid.first_rows[sheet.line :] if row):
        raise sheet.error(sheet.line + 1, f"this may be a header or a row. {_ADVICE}")
    if sum(map(is_code, second)) - sum(map(is_code, first)) > len(pairs) / 2:
        raise file.error(f"seems to have its names first and its ids second. {_ADVICE}")
    return sheet


def _first_pairs(file: InputFile) -> tuple[Grid, list[Row]]:
    """Returns the file as it splits into two columns, and its first rows that fill just those."""
    with suppress(NoHeaderError):
        grid, *ties = best_grids(file, 2)
        if ties:
            problem = "splits as well at either of two separators"
            raise file.error(f"{problem}. {_ADVICE}, and give the key delimiter")
        rows = [(line, cells) for line, cells in enumerate(grid.first_rows, start=1) if any(cells)]
        pairs = [
            (line, [cell.strip() for cell in cells[:2]])
            for line, cells in rows
            if count_filled(cells[:2]) == count_filled(cells) == 2
        ]
        if 2 * sum(not _FIXED_WIDTH.match(cells[0]) for _, cells in pairs) >= max(1, len(rows)):
            return grid, pairs
    raise file.error(f"has neither two columns, nor a header with concept_id and name. {_ADVICE}")


def _shape(id: str) -> str:
    return re.sub(r"\d+", "0", id)


def _is_header(ids: list[str], name: str) -> bool:
    """Asks for two signs that the first id and its name are titles, since a name may be "Title"."""
    is_name_title = bool(_NAME_TITLE.fullmatch(name))
    if _ID_TITLE.fullmatch(ids[0]):
        return is_name_title or 2 * sum(map(is_code, ids[1:])) > len(ids[1:])
    return is_name_title and is_word_above_codes(ids)
