"""MIMIC-III's `NOTEEVENTS.csv`. No message from here may quote a note."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.delimited import Sheet
from keblm_ray.sources.files import line_error
from keblm_ray.sources.tables import RawRows

CATEGORIES = (
    *("Case Management", "Consult", "Discharge summary", "ECG", "Echo", "General", "Nursing"),
    *("Nursing/other", "Nutrition", "Pharmacy", "Physician", "Radiology", "Rehab Services"),
    *("Respiratory", "Social Work"),
)
COLUMNS = ("ROW_ID", "CATEGORY", "ISERROR", "TEXT")
IS_ERROR = {"": False, "0": False, "0.0": False, "1": True, "1.0": True}
"""pandas saves this column as floats."""
PLACEHOLDER = re.compile(r"\[\*\*[^\[\]]{0,200}?\*\*\]")
"""Bounded, so that one that is never closed takes no text with it."""


def _known_category(category: str) -> str:
    for known in CATEGORIES:
        if known.casefold() == category.strip().casefold():
            return known
    raise ValueError(f"it is none of MIMIC-III's categories: {', '.join(CATEGORIES)}")


class MimicNotes(Source):
    tables = ("documents",)
    file_names = r".*NOTEEVENTS.*\.(csv|tsv)"
    terms = "PhysioNet's data use agreement. The model may have memorised notes."

    format: Literal["mimic-notes"] = "mimic-notes"
    namespace: Name = "mimic"
    categories: list[Annotated[str, AfterValidator(_known_category)]] | None = Field(
        None, min_length=1
    )
    """Keep only notes of these categories, such as `[Discharge summary, Nursing]`, in any case."""
    placeholders: Literal["drop", "keep"] = "drop"
    """Whether to `drop` or `keep` the `[** … **]` that stand for names, places and dates."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        wanted = {category.casefold() for category in self.categories or ()}
        notes = Sheet.with_columns(file, COLUMNS).rows(COLUMNS, prose=["TEXT"])
        for line, (id, category, error, text) in notes:
            rows.tally.records += 1
            if not id.isdecimal():
                raise line_error(file, line, "ROW_ID is not a whole number")
            if error not in IS_ERROR:
                raise line_error(file, line, "ISERROR is not 1, 0 or empty")
            if IS_ERROR[error]:
                rows.tally.drop("marked as an error")
            elif wanted and category.casefold() not in wanted:
                rows.tally.drop("of another category")
            else:
                kept = text if self.placeholders == "keep" else PLACEHOLDER.sub(" ", text)
                rows.add_text("documents", id, kept.strip())
