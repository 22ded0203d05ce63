"""Scores the output of `keblm map` for an ontology, beside TF-IDF. Prints JSON Lines.

A term counts if it has a cross-reference to MeSH that is a concept of the dictionary.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

from keblm_ray.inference.mapping import best_matches
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.linking.linker import Linker, LinkerSettings
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.sources.tables import XREF


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.mapping", description=__doc__)
    parser.add_argument("ontology", help="such as doid.obo")
    parser.add_argument("dictionary", help="such as CTD_diseases.tsv")
    parser.add_argument("mapping", type=Path, help="the SSSOM file")
    options = parser.parse_args()
    files = options.ontology, options.dictionary
    terms, dictionary = (Dictionary.read([name_source(file)], True) for file in files)
    known = set(dictionary.concepts["concept_id"].to_pylist())
    with options.mapping.open(encoding="utf-8", newline="") as lines:
        table = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")
        rows = {row["subject_id"]: row for row in table}
    references = defaultdict(set)
    for row in name_source(options.ontology).read().tables["xrefs"].to_pylist():
        if row["kind"] == XREF and row["concept_id"] in rows and row["other_id"] in known:
            references[row["concept_id"]].add(row["other_id"])
    gold = {
        id: mesh
        for id, others in references.items()
        if (mesh := {other for other in others if "MESH:" in other})
    }

    def report(name: str, found: dict[str, str]) -> None:
        right = [found[id] in gold[id] for id in gold if id in found]
        row = {"terms": len(right), "top1": round(100 * sum(right) / len(right), 1)}
        print(json.dumps({"linker": name, **row}))

    report("keblm", {id: row["object_id"] for id, row in rows.items()})
    accepted = (row for row in rows.values() if row["comment"].startswith("accept"))
    report("keblm, accepted", {row["subject_id"]: row["object_id"] for row in accepted})
    best = best_matches(terms, Linker(dictionary, None, LinkerSettings(True, 25, "first", 0)))
    ids = {
        term.concept_id: matches[0].concept.concept_id if matches else ""
        for term, (_, matches) in best
    }
    report("tf-idf", ids)


if __name__ == "__main__":
    main()
