"""Reads the multiscale interactome of drugs, diseases, proteins and biological functions.

Its six tables circulate under two sets of file names, so a row's node types give its relation.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from keblm_ray.config.settings import Name
from keblm_ray.sources.base import Input, Source
from keblm_ray.sources.reading.files import InputFile
from keblm_ray.sources.reading.records import find_header
from keblm_ray.sources.reading.sheets import normalize_title
from keblm_ray.sources.tables import PREFERRED, SYNONYM, RawRows

EDGES = ("node_1", "node_1_name", "node_1_type", "node_2", "node_2_name", "node_2_type")
TREATMENTS = ("drug", "drug_name", "indication", "indication_name")
TYPES = {
    "drug": "drug",
    "indication": "disease",
    "protein": "protein",
    "biologicalfunction": "biological function",
    "functionalpathway": "biological function",
}
RELATIONS = {
    ("drug", "protein"): "interacts with",
    ("protein", "protein"): "interacts with",
    ("disease", "protein"): "is related to",
    ("protein", "biological function"): "has function",
    # The table does not say whether an edge is GO's "is a", "part of" or "regulates".
    ("biological function", "biological function"): "falls under",
    ("drug", "disease"): "treats",
}


class Node(NamedTuple):
    id: str
    name: str
    type: str


class Msi(Source):
    tables = ("concepts", "names", "triples")
    file_names = (r".*(_to_|drug_indication).*\.(tsv|csv)",)
    terms = "Derived from several databases, each under its own terms."
    version = 2
    correction = 'Version 1 said "is a" also of functions that regulate another, or are part of it.'

    format: Literal["msi"] = "msi"
    namespace: Name = "msi"

    def parse(self, input: Input, rows: RawRows) -> None:
        [file] = input
        nodes: dict[Node, None] = {}
        for number, head, tail in _edges(file):
            if (relation := RELATIONS.get((head.type, tail.type))) is None:
                raise file.line_error(number, "no table of the interactome links these node types")
            rows.tally.records += 1
            if not (head.id and tail.id):
                rows.tally.suspect("an id is empty")
            elif head.id == tail.id:
                rows.tally.drop("relation of a concept to itself")
            else:
                rows.add("triples", head.id, relation, tail.id)
                nodes |= dict.fromkeys((head, tail))

        for id, name, type in nodes:
            rows.add("types", id, type)
            if name:
                rows.add("names", id, name, PREFERRED)
            elif type == "drug" and not re.fullmatch(r"DB\d+", id):
                rows.add("names", id, id, SYNONYM)  # Drugs outside DrugBank go by their names.


def _edges(file: InputFile) -> Iterator[tuple[int, Node, Node]]:
    sheet = find_header(file, EDGES, TREATMENTS)
    if sheet.has(*EDGES):
        for number, (head, head_name, head_type, tail, tail_name, tail_type) in sheet.rows(EDGES):
            head_type = TYPES.get(normalize_title(head_type), "")
            tail_type = TYPES.get(normalize_title(tail_type), "")
            yield number, Node(head, head_name, head_type), Node(tail, tail_name, tail_type)
    else:
        for number, (drug, drug_name, disease, disease_name) in sheet.rows(TREATMENTS):
            yield number, Node(drug, drug_name, "drug"), Node(disease, disease_name, "disease")
