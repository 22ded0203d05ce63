"""Turns GSC+, PsyTAR, AskAPatient and ICD-10-CM, as published, into plain CSV with headers."""

import argparse
import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from keblm_ray.pretrain.demo import inclusion_terms

MENTIONS, NAMES = ("mention", "concept_id"), ("concept_id", "name")


def gsc_plus(source: Path, target: Path) -> None:
    """Writes each split as a table of mentions, and as whole documents in the format `spans`."""
    for split in ("dev", "test"):
        abstracts = list(_abstracts(source / f"GSCplus_{split}_gold.tsv"))
        rows = ((a["id"], s["text"], s["concept_id"]) for a in abstracts for s in a["spans"])
        _write(target / f"{split}.csv", ("doc_id", *MENTIONS), rows)
        (file := target / f"{split}.jsonl").write_text("\n".join(map(json.dumps, abstracts)) + "\n")
        print(file)


def psytar(source: Path, target: Path) -> None:
    _write(target / "names.csv", NAMES, _read(source / "standard.txt"))
    for split in ("train", "test"):
        rows = ((mention, id) for id, mention in _read(source / f"{split}.txt"))
        _write(target / f"{split}.csv", MENTIONS, rows)


def askapatient(source: Path, target: Path) -> None:
    concepts = json.loads((source / "askapatient.json").read_bytes())
    names = ((id, name) for id, entries in concepts.items() for _, name in entries)
    _write(target / "names.csv", NAMES, names)
    for split, theirs in (("train", "train"), ("dev", "validation"), ("test", "test")):
        rows = _read(source / f"AskAPatient.fold-0.{theirs}.txt", encoding="latin-1")
        _write(target / f"{split}.csv", MENTIONS, ((mention, id) for id, _, mention in rows))


def icd10cm(source: Path, target: Path) -> None:
    """Writes the codes of diseases, and their inclusion terms. A category counts as a document."""
    codes, terms = inclusion_terms(source)
    _write(target / "names.csv", NAMES, codes)
    rows = ((code[:3], term, code) for term, code in terms)
    _write(target / "terms.csv", ("doc_id", *MENTIONS), rows)


CONVERTERS = {
    "gsc-plus": gsc_plus,
    "psytar": psytar,
    "askapatient": askapatient,
    "icd10cm": icd10cm,
}


def _abstracts(file: Path) -> Iterator[dict]:
    """Reads a file of GSC+, which has a line for each PMID, its text, and each of its mentions."""
    for abstract in file.read_text("utf-8").strip().split("\n\n"):
        pmid, text, *lines = abstract.split("\n")
        spans = [
            {"start": int(start), "end": int(end), "type": "Phenotype"}
            | {"text": mention, "concept_id": id}
            for start, end, mention, id in (line.split("\t") for line in lines)
        ]
        yield {"id": pmid, "text": text, "spans": spans}


def _read(file: Path, encoding: str = "utf-8") -> list[list[str]]:
    with file.open(encoding=encoding, newline="") as lines:
        return list(csv.reader(lines, delimiter="\t"))


def _write(file: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as out:
        csv.writer(out).writerows([header, *rows])
    print(file)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.linking.tables", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the sets, which gets tables/")
    data = parser.parse_args().data
    for name, convert in CONVERTERS.items():
        convert(data / name, data / "tables" / name)


if __name__ == "__main__":
    main()
