"""Concept ids, as corpora and dictionaries write them."""

import re

NO_CONCEPT = frozenset({"", "-", "-1", "cui-less"})
_PREFIX = re.compile(r"(?i)^(MESH|OMIM|UMLS):\s*")
_VARIANT = re.compile(r"(?i)(^|[,;\s])[cgmnpr]?\|(SUB|DEL|INS|INDEL|DELINS|DUP|FS|Allele)\|")
"""How tmVar's ids begin, such as `p|SUB|A|10|T`. Their bars and plus signs separate nothing."""
_CODE = re.compile(r"(\w+:\s*)*[A-Za-z_]*\d[\w.]*(-\d+)?")


def concept_ids(cell: str) -> tuple[str, ...]:
    """`MESH:D1 | D2+OMIM:3, UMLS:C4` is D1, D2, 3 and C4. Corpora differ in writing prefixes."""
    if _VARIANT.search(cell):
        return tuple(filter(None, map(str.strip, re.split(r"[,;]", cell))))
    ids = (id for each in cell.split("|") for summed in _summed(each) for id in _listed(summed))
    bare = (_PREFIX.sub("", id) for id in ids)
    return tuple(id for id in bare if id.lower() not in NO_CONCEPT)


def _listed(cell: str) -> list[str]:
    """Only codes are listed with commas: `1,2-diol` is one id."""
    items = [item.strip() for item in re.split(r"[,;]", cell)]
    are_codes = all(_CODE.fullmatch(item) or item.lower() in NO_CONCEPT for item in items)
    return items if are_codes else [cell.strip()]


def _summed(cell: str) -> list[str]:
    """`D1+D2` is two ids, and `CD4+` is one."""
    items = [item.strip() for item in cell.split("+")]
    return items if all(items) else [cell.strip()]
