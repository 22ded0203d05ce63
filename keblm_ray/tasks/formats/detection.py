"""Tells the format of a split whose task does not state one."""

from dataclasses import replace

from keblm_ray.errors import InputError
from keblm_ray.sources.reading.files import NOT_NOTES, InputFile, all_files
from keblm_ray.tasks.formats import WHAT_WE_TAKE, SplitFiles, starts_with
from keblm_ray.tasks.formats.span_sheets import is_span_sheet
from keblm_ray.tasks.formats.spans import has_lists_of_spans

_JSON = r'\s*(\[\s*)?\{\s*"'
_SIGNS = {
    "bioc": rf'(?s)\s*<.*<collection|\s*<collection|{_JSON}.*\b(passages|infons)"\s*:',
    "table": rf'(?s){_JSON}.*\bmention"\s*:',
    "spans": _JSON,
    "pubtator": r"\s*[^|\t\n]+\|t\|",
}
"""A file is of the first format whose pattern matches its beginning."""


def find_format(stated: str | None, files: SplitFiles, otherwise: str) -> str:
    """Returns the format in which to read a split. `otherwise` is the task's plainest one.

    JSON is never CoNLL, so a task that says `conll` reads a tool's export all the same.
    """
    if stated and stated != "conll":
        return stated
    found = all_files(files.location)
    found = [
        replace(file, encoding=files.encoding) for file in found if file.is_named(NOT_NOTES + ".*")
    ]
    if stated:
        return "spans" if found and all(starts_with(file, _JSON) for file in found) else stated
    if any(file.suffix == ".ann" for file in found):
        return "brat"
    formats = {_format_of(file, otherwise) for file in found}
    if len(formats) > 1:
        kinds = " and ".join(sorted(formats))
        raise InputError(f"{files.path} has files of {kinds}. Choose with the key format.")
    return formats.pop() if formats else otherwise


def _format_of(file: InputFile, otherwise: str) -> str:
    for name, sign in _SIGNS.items():
        if (name != "table" or otherwise == name) and starts_with(file, sign):
            return name
    if is_span_sheet(file) or has_lists_of_spans(file):
        return "spans"
    is_sheet = otherwise != "table" and file.suffix in (".csv", ".xlsx", ".parquet")
    if is_sheet or starts_with(file, r"\s*<[?!\w]"):
        raise file.error(f"needs the key format, or is of none that this task has. {WHAT_WE_TAKE}")
    return otherwise
