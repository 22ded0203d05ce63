"""Takes the answers on diseases out of MedQuAD's repository."""

import json
import re
from collections.abc import Iterable

from lxml import etree

ON_DISEASES = re.compile(r"[^/]+/([1-689]_[^/]+/[^/]+)\.xml")
"""Folder 7 is on the health of the elderly, and folders 10 to 12 are published without answers."""
LISTS_PHENOTYPES = "Human Phenotype Ontology"
"""Such an answer is a list of HPO's own names, and no prose."""


def answers(files: Iterable[tuple[str, bytes]]) -> bytes:
    """Returns each distinct answer as a line of JSON, from the files' names and contents."""
    ids: dict[str, str] = {}
    for name, content in files:
        if found := ON_DISEASES.fullmatch(name):
            for number, pair in enumerate(etree.fromstring(content).iter("QAPair"), start=1):
                text = pair.findtext("Answer", "").strip()
                if text and LISTS_PHENOTYPES not in text:
                    ids.setdefault(text, f"{found[1]}#{number}")
    lines = (json.dumps({"doc_id": id, "text": text}) for text, id in ids.items())
    return "".join(f"{line}\n" for line in lines).encode()
