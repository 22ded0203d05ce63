"""An invented corpus that mentions the ontology of `tests/ontology.py`, and a recipe for it."""

import json
import random

from tests.ontology import PARTS, QUALITIES

MENTIONS = (
    "method=contrastive",
    "sources.notes={format: table, path: notes.jsonl}",
    "adapters={mentions: {objective: mentions, sources: [terms, notes]}}",
    *(f"adapters.mentions.{key}" for key in ("steps=150", "lr=2e-2", "batch_size=16")),
)
"""Overrides of `Project`'s recipe."""
WITH_SYNONYMS = (*MENTIONS, "adapters.synonyms={objective: synonyms, batch_size: 16, steps: 20}")
FRAMES = ["The {} is of 3.", "X has {}, {} of the 5.", "Is the {} 7 or 8?", "It is of the 9."]


def write_notes(folder, count=150):
    """A plain quality never stands before a formal part, as it does in no name."""
    rng = random.Random(0)

    def name():
        (formal, plain), (formal_part, part) = rng.choice(QUALITIES), rng.choice(PARTS)
        return rng.choice([f"{formal} {formal_part}", f"{plain} {part}", f"{formal} {part}"])

    texts = (
        " ".join(f.format(name(), name()) for f in rng.sample(FRAMES, 3)) for _ in range(count)
    )
    rows = (json.dumps({"doc_id": f"n{n}", "text": text}) for n, text in enumerate(texts))
    (folder / "notes.jsonl").write_text("\n".join(rows) + "\n")
