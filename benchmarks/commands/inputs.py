"""Writes the commands' inputs from Mondo and MedQuAD, to which none of their code was tuned."""

import csv
import gzip
import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.commands.peers import BATCH_SIZE, EPOCHS


class Size(NamedTuple):
    concepts: int
    mentions: int
    notes: int
    steps: int
    labels: int


SIZES = {"small": Size(200, 10, 10, 30, 100), "large": Size(20_000, 10_000, 5000, 1000, 3000)}
"""A user's usual job is taken to be a tenth of the large one."""


def write_inputs(data: Path, folder: Path, size: Size, backbone: str) -> None:
    """Writes a vocabulary, mentions and notes, a recipe, and tasks of linking and tagging."""
    rng = random.Random(0)
    with gzip.open(data / "mondo/mondo.json.gz") as stream:
        terms = [term for term in json.load(stream) if term.get("name")]
    terms = rng.sample(terms, size.concepts)
    names = [(term["id"], term["name"]) for term in terms]
    synonyms = [(term["id"], name) for term in terms for name in term.get("synonyms") or ()]
    rng.shuffle(synonyms)
    unseen, known = synonyms[: len(synonyms) // 4], synonyms[len(synonyms) // 4 :]
    _write_table(folder / "names.csv", ("concept_id", "name"), names + known)
    _write_table(folder / "others.csv", ("concept_id", "name"), _renamed(unseen[: size.mentions]))
    _write_lines(folder / "mentions.txt", (name for _, name in unseen[: size.mentions]))
    with gzip.open(data / "medquad/answers.jsonl.gz", "rt") as lines:
        notes = rng.sample([json.loads(line)["text"] for line in lines], size.notes)
    _write_lines(folder / "notes.txt", notes)

    splits = {"train": unseen[: size.labels], "test": unseen[-size.labels // 5 :]}
    for split, rows in splits.items():
        _write_table(folder / f"{split}.csv", ("concept_id", "mention"), rows)
        _write_lines(folder / f"{split}.jsonl", (_labelled_sentence(name) for _, name in rows))
    training = {"epochs": EPOCHS, "batch_size": BATCH_SIZE}
    synonym_keys = {"objective": "synonyms", "steps": size.steps, "batch_size": BATCH_SIZE}
    files = {
        "recipe": {
            "backbone": backbone,
            "sources": {"names": {"format": "table", "path": "names.csv"}},
            "adapters": {"synonyms": synonym_keys},
        },
        "linking": {"task": "linking", "dictionary": "names.csv", **training}
        | {split: f"{split}.csv" for split in splits},
        "tagging": {"task": "tagging", "format": "spans", **training}
        | {split: f"{split}.jsonl" for split in splits},
    }
    for name, keys in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys))


def _renamed(rows: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(f"OTHER:{number}", name) for number, (_, name) in enumerate(rows)]


def _labelled_sentence(name: str) -> str:
    span = {"start": len("She has "), "end": len(f"She has {name}"), "type": "Disease"}
    return json.dumps({"text": f"She has {name} since May.", "spans": [span]})


def _write_table(file: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])


def _write_lines(file: Path, texts: Iterable[str]) -> None:
    file.write_text("".join(f"{' '.join(text.split())}\n" for text in texts), "utf-8")
