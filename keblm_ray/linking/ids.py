"""Reads concept ids, which each corpus and dictionary writes in its own way."""

import re

NO_CONCEPT = frozenset({"", "-", "-1", "cui-less"})
OMOP_NO_CONCEPT = "0", "No matching concept"
"""OMOP has a concept with this id and name. In another dictionary, 0 may be a real concept."""
_PREFIX = re.compile(r"(?i)^(MESH|OMIM|UMLS):\s*")
_CODE = re.compile(r"(\w+:\s*)*[A-Za-z_]*\d[\w.]*(-\d+)?")
_VARIANT = re.compile(r"(?i)(^|[,;\s])[cgmnpr]?\|(SUB|DEL|INS|INDEL|DELINS|DUP|FS|Allele)\|")
"""Matches tmVar's ids, such as `p|SUB|A|10|T`, whose bars and plus signs separate nothing."""


def concept_ids(cell: str) -> tuple[str, ...]:
    """Returns the bare ids in a cell: `MESH:D1 | D2+OMIM:3, UMLS:C4` has D1, D2, 3 and C4."""
    if _VARIANT.search(cell):
        return tuple(filter(None, map(str.strip, re.split(r"[,;]", cell))))
    summands = (summand for part in cell.split("|") for summand in _split_at_plus(part))
    bare = (_PREFIX.sub("", id) for summand in summands for id in _split_at_commas(summand))
    return tuple(id for id in bare if id.lower() not in NO_CONCEPT)


def _split_at_plus(cell: str) -> list[str]:
    """Splits `D1+D2` into two ids, but leaves `CD4+` whole."""
    items = [item.strip() for item in cell.split("+")]
    return items if all(items) else [cell.strip()]


def _split_at_commas(cell: str) -> list[str]:
    """Splits a list of codes, but leaves an id such as `1,2-diol` whole."""
    items = [item.strip() for item in re.split(r"[,;]", cell)]
    are_codes = all(_CODE.fullmatch(item) or item.lower() in NO_CONCEPT for item in items)
    return items if are_codes else [cell.strip()]
