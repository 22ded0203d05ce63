"""Reads the notes of MIMIC-III and of MIMIC-IV-Note. No message from here may quote a note."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.records import Records, open_records
from keblm_ray.sources.tables import RawRows

CATEGORIES = (
    *("Case Management", "Consult", "Discharge summary", "ECG", "Echo", "General", "Nursing"),
    *("Nursing/other", "Nutrition", "Pharmacy", "Physician", "Radiology", "Rehab Services"),
    *("Respiratory", "Social Work"),
)
III_COLUMNS = ("ROW_ID", "CATEGORY", "ISERROR", "TEXT")
IV_COLUMNS = ("note_id", "note_type", "text")
NOTE_TYPES = {
    "DS": "Discharge summary",
    "AD": "Discharge summary",
    "RR": "Radiology",
    "AR": "Radiology",
}
"""MIMIC-IV's notes and their addenda get MIMIC-III's categories."""
EMPTY = ("", "NA")
"""R writes NA for an empty cell."""
IS_ERROR = dict.fromkeys([*EMPTY, "0", "0.0"], False) | {"1": True, "1.0": True}
"""pandas saves this column as floats."""
_ROW_ID = re.compile(r"\d+(\.0)?|\de\+0\d", re.ASCII)
"""pandas and R write numbers as 174.0 and 1e+05."""
BRACKETED = re.compile(r"\[\*\*[^\[\]]{0,200}?\*\*\]")
"""MIMIC-III's placeholder is bounded, so that an unclosed one takes no text along."""
UNDERSCORES = re.compile(r"(?<!_)___(?!_)")
"""A run that is longer than MIMIC-IV's placeholder is a rule that the writer drew."""

Note = tuple[str, str, bool, str]
"""A note has an id, a category, a mark for errors, and a text."""


def _known_category(category: str) -> str:
    for known in CATEGORIES:
        if known.casefold() == category.strip().casefold():
            return known
    raise ValueError(f"it is none of MIMIC's categories: {', '.join(CATEGORIES)}")


class MimicNotes(Source):
    tables = ("documents",)
    file_names = (
        r".*NOTEEVENTS.*\.(csv|tsv)",
        r"(NOTEEVENTS|discharge|radiology)\.(csv|tsv|parquet)",
    )
    terms = "PhysioNet's data use agreement. The model may have memorised notes."
    is_clinical = True

    format: Literal["mimic-notes"] = "mimic-notes"
    namespace: Name = "mimic"
    categories: list[Annotated[str, AfterValidator(_known_category)]] | None = Field(
        None, min_length=1
    )
    """Keep only notes of these categories, such as `[Discharge summary, Nursing]`, in any case."""
    placeholders: Literal["drop", "keep"] = "drop"
    """Whether to `drop` or `keep` the `[** … **]` or `___` in place of names, places and dates."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        wanted = {category.casefold() for category in self.categories or ()}
        records = open_records(file, III_COLUMNS, IV_COLUMNS)
        if records.has(*III_COLUMNS):
            notes, placeholder = _mimic_iii_notes(records), BRACKETED
        elif records.has(*IV_COLUMNS):
            notes, placeholder = _mimic_iv_notes(records), UNDERSCORES
        else:
            iii, iv = ", ".join(III_COLUMNS), ", ".join(IV_COLUMNS)
            raise file.error(f"has neither the columns {iii}, nor {iv}")
        for id, category, is_error, text in notes:
            rows.tally.records += 1
            if is_error:
                rows.tally.drop("marked as an error")
            elif wanted and category.casefold() not in wanted:
                rows.tally.drop("of another category")
            else:
                kept = text if self.placeholders == "keep" else placeholder.sub(" ", text)
                rows.add_text("documents", id, "" if text in EMPTY else kept.strip())


def _mimic_iii_notes(records: Records) -> Iterator[Note]:
    for line, (id, category, error, text) in records.rows(III_COLUMNS, prose=["TEXT"]):
        if not _ROW_ID.fullmatch(id):
            raise records.error(line, "ROW_ID is not a whole number")
        if error not in IS_ERROR:
            raise records.error(line, "ISERROR is not 1, 0 or empty")
        yield id if id.isdecimal() else f"{float(id):.0f}", category, IS_ERROR[error], text


def _mimic_iv_notes(records: Records) -> Iterator[Note]:
    for line, (id, type, text) in records.rows(IV_COLUMNS, prose=["text"]):
        if id in EMPTY:
            raise records.error(line, "note_id is empty")
        yield id, NOTE_TYPES.get(type.upper(), type), False, text
