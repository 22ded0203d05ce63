"""Ids that a spreadsheet took for numbers or dates. What they were cannot be recovered."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from keblm_ray.reading.files import InputFile
from keblm_ray.sources.tally import Tally

ROUNDED = r"^\d([.,]\d+)?[Ee]\+(1[1-9]|[2-9]\d)$"
"""A spreadsheet writes a number of twelve digits or more this way."""
ADVICE = "Go back to the original file, and import that column as text"
_MONTH = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_REPLACED = re.compile(rf"\d\d?-({_MONTH})|({_MONTH})-\d\d|\d{{4}}-\d\d-\d\d|#N/A|#[A-Z/0]+[!?]")
"""The gene SEPT2 becomes 2-Sep, and the name "-itis" becomes #NAME?."""


def refuse_rounded_ids(file: InputFile, rows: pa.Table) -> None:
    for column in {"concept_id", "head_id", "tail_id"}.intersection(rows.column_names):
        ids = rows[column].filter(pc.match_substring(rows[column], "+"))
        if rounded := ids.filter(pc.match_substring_regex(ids, ROUNDED)):
            raise file.error(
                f"has ids that a spreadsheet has rounded, such as {rounded[0]}. {ADVICE}"
            )


def doubt_replaced(id: str, name: str, tally: Tally) -> None:
    if _REPLACED.fullmatch(id) or _REPLACED.fullmatch(name):
        tally.doubt("id or name that a spreadsheet may have made a date or an error")
