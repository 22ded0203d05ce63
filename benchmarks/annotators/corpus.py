"""Writes the unlabelled corpus: PubMed and MedQuAD, without the documents of any labelled set."""

import argparse
import json
import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from keblm_ray.sources.pubmed import Pubmed
from keblm_ray.sources.reading.objects import read_json
from keblm_ray.sources.table import Table
from keblm_ray.tasks.formats import SplitFiles
from keblm_ray.tasks.formats.documents import DOCUMENTS

CORPUS = "tables/corpus.jsonl"
LABELLED = {
    "ncbi-disease/NCBI*_corpus.txt*": "pubtator",
    "bc5cdr/CDR_*.PubTator.txt*": "pubtator",
    "biored/*.PubTator": "pubtator",
    "tables/gsc-plus/*.jsonl": "spans",
}
SHARED_WORDS = 13
"""A document that shares this many words in a row with a labelled one may be a copy of it."""

Documents = Iterable[tuple[str, str]]
"""Each document is an id and a text."""


def without_labelled(corpus: Documents, labelled: Documents) -> Iterator[tuple[str, str]]:
    """Leaves out each document that has a labelled one's id, or a passage of its text."""
    ids, passages = set(), set[int]()
    for id, text in labelled:
        ids.add(id)
        passages.update(_passages(text))
    return (
        (id, text) for id, text in corpus if id not in ids and passages.isdisjoint(_passages(text))
    )


def _passages(text: str) -> Iterator[int]:
    words = tuple(re.findall(r"[^\W_]+", text.casefold()))
    starts = range(max(1, len(words) - SHARED_WORDS + 1))
    return (hash(words[start : start + SHARED_WORDS]) for start in starts)


def _labelled(data: Path) -> Iterator[tuple[str, str]]:
    for path, format in LABELLED.items():
        documents = DOCUMENTS[format](SplitFiles(str(data / path)))
        yield from ((document.id, document.text) for document in documents)
    [questions] = SplitFiles(str(data / "pubmedqa/ori_pqal.json*")).named(".*")
    by_pmid = read_json(questions)
    assert isinstance(by_pmid, dict)
    for pmid, question in by_pmid.items():
        yield pmid, " ".join(question["CONTEXTS"])


def write_corpus(data: Path) -> None:
    """Writes the documents in a fixed random order, so that the first of them are a sample."""
    labelled, rows = list(_labelled(data)), []
    for source in (
        Pubmed(path=str(data / "pubmed/pubmed*.xml.gz")),
        Table(path=str(data / "medquad/answers.jsonl.gz")),
    ):
        table = source.read().tables["documents"].to_pydict()
        kept = list(without_labelled(zip(table["doc_id"], table["text"], strict=True), labelled))
        rows += [{"doc_id": id, "text": text, "source": source.format} for id, text in kept]
        print(f"{source.path}: {len(kept):,} of {len(table['text']):,} documents are kept.")
    rows.sort(key=lambda row: sha256(row["doc_id"].encode()).digest())
    (data / CORPUS).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.annotators.corpus", description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder of the sets, which gets {CORPUS}")
    write_corpus(parser.parse_args().data)
