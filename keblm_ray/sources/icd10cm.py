"""Reads ICD-10-CM from the first of its three forms that is there. Ids have their dot.

The tabular list, in XML, also gives inclusion terms as names and chapters as types, but lacks the
codes that only a seventh character makes. The order file has those, and short names. The codes
file has only the billable codes, and so gives no triples.
"""

import re
from typing import Literal

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.markup import Element, element_text, stream_children
from keblm_ray.sources.reading.records import MAX_PREAMBLE
from keblm_ray.sources.tables import ALTERNATIVE, PREFERRED, SYNONYM, RawRows

_CODE = r"(?P<code>[A-Z][0-9A-Z]{2}\.?[0-9A-Z]{0,4})"
_CODES_LINE = re.compile(rf"{_CODE}\s+(?P<long>\S.*)")
_ORDER_LINE = re.compile(rf"\d{{5}} {_CODE} +[01] (?P<short>.{{60}}) (?P<long>\S.*)")
_ADVICE = "Read other lists of codes with format: table"
_RANGE = re.compile(r"\s*\(\w{3}-\w{3}\)$")


class Icd10cm(Source):
    tables = ("concepts", "names", "triples", "xrefs")
    file_names = (
        r"(?!.*addenda).*tabular.*\.xml",
        r"(?!.*addenda).*order.*\.txt",
        r"(?!.*addenda).*codes.*\.txt",
    )
    terms = "Published by the US National Center for Health Statistics."

    format: Literal["icd10cm"] = "icd10cm"
    namespace: Name = "icd10cm"
    inclusion_terms: bool = True
    """Whether the conditions that the tabular list includes under a code are names of that code.
    Some are synonyms, and others are narrower."""

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        if file.suffix == ".xml":
            self._add_tabular(file, rows)
        else:
            _add_fixed_width(file, rows)
        if not rows.tally.records:
            raise file.error(f"has no codes of ICD-10-CM. {_ADVICE}")

    def _add_tabular(self, file: InputFile, rows: RawRows) -> None:
        expected, advice = "ICD-10-CM's tabular list", "Give that, or the codes as a table"
        for chapter in stream_children(file, ["ICD10CM.tabular"], expected, advice):
            for entry in chapter.iter("diag"):
                code, name = _child_text(entry, "name"), _child_text(entry, "desc")
                if not (code and name):
                    raise file.line_error(entry.sourceline, "a diag lacks its name or its desc")
                parent = entry.getparent()
                above = _child_text(parent, "name") if parent.tag == "diag" else ""
                _add_code(code, name, above, rows)
                if title := _RANGE.sub("", _child_text(chapter, "desc")):
                    rows.add("types", code, title)
                for note in entry.xpath("inclusionTerm/note | includes/note"):
                    if self.inclusion_terms:
                        rows.add_text("names", code, element_text(note), SYNONYM)
                    else:
                        rows.tally.drop("inclusion term")


def _add_fixed_width(file: InputFile, rows: RawRows) -> None:
    seen, title_lines = set[str](), 0
    for number, line in enumerate(map(str.strip, file.lines()), start=1):
        found = _ORDER_LINE.fullmatch(line) or _CODES_LINE.fullmatch(line)
        if found and any(map(str.isdigit, found["code"])):
            code = found["code"].replace(".", "")
            above = (code[:length] for length in range(len(code) - 1, 2, -1))
            parent = next((prefix for prefix in above if prefix in seen), "")
            seen.add(code)
            _add_code(_dotted(code), found["long"], _dotted(parent), rows)
            if short := found.groupdict().get("short"):
                rows.add_text("names", _dotted(code), short.strip(), SYNONYM)
        elif line and not seen and number <= MAX_PREAMBLE and not line[0].isdigit():
            title_lines += 1
        elif line:
            problem = "expected a code of ICD-10-CM, spaces and its name"
            raise file.line_error(number, f"{problem}. {_ADVICE}")
    rows.tally.suspect("line above the codes", title_lines)


def _add_code(code: str, name: str, parent: str, rows: RawRows) -> None:
    rows.tally.records += 1
    rows.add("names", code, name, PREFERRED)
    if "." in code:  # Claims and most databases leave the dot out.
        rows.add("xrefs", code, ALTERNATIVE, code.replace(".", ""))
    if parent:
        rows.add("triples", code, "is a", parent)


def _dotted(code: str) -> str:
    return f"{code[:3]}.{code[3:]}" if code[3:] else code


def _child_text(element: Element, tag: str) -> str:
    child = element.find(tag)
    return "" if child is None else element_text(child)
