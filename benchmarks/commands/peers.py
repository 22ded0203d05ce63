"""Does each command's job with the usual libraries, or else the least that any program must do.

`peers.py NAME BACKBONE STEPS` runs in the folder of the inputs, without keblm_ray. A function's
docstring is printed beside its time.
"""

import csv
import json
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

BATCH_SIZE, EPOCHS = 64, 2


def start(backbone: str, steps: int) -> None:
    """floor: import typer and pydantic"""
    import pydantic.main  # noqa: F401
    import typer  # noqa: F401


def read(backbone: str, steps: int) -> None:
    """floor: read and de-duplicate the names with pandas"""
    import pandas

    print(pandas.read_csv("names.csv").drop_duplicates().describe())


def read_on_ray(backbone: str, steps: int) -> None:
    """floor: start Ray, and read the names in a task"""
    import ray

    ray.init(address="local", include_dashboard=False)
    ray.get(ray.remote(_rows).remote("names.csv"))


def draw(backbone: str, steps: int) -> None:
    """floor: draw one curve with matplotlib"""
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().plot(range(steps))
    figure.savefig("curve.svg")


def load(backbone: str, steps: int) -> None:
    """floor: load the backbone with transformers, read one text, and save it"""
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(backbone), AutoTokenizer.from_pretrained(backbone)
    model(**tokenizer("renal cyst", return_tensors="pt"))
    model.save_pretrained("saved")


def match(backbone: str, steps: int) -> None:
    """floor: find the lower-cased names with Aho-Corasick"""
    from ahocorasick_rs import AhoCorasick, MatchKind

    names = [name.lower() for _, name in _rows("names.csv")]
    automaton = AhoCorasick(names, matchkind=MatchKind.LeftmostLongest)
    for note in _lines("notes.txt"):
        print(json.dumps(automaton.find_matches_as_indexes(note.lower())))


def embed(backbone: str, steps: int) -> None:
    """peer: sentence-transformers"""
    _encoder(backbone).encode(_lines("notes.txt"))


def link(backbone: str, steps: int) -> None:
    """peer: sentence-transformers' semantic search"""
    _link(_encoder(backbone), _lines("mentions.txt"))


def score(backbone: str, steps: int) -> None:
    """peer: sentence-transformers' semantic search, for one model"""
    _link(_encoder(backbone), [mention for _, mention in _rows("test.csv")])


def pretrain(backbone: str, steps: int) -> None:
    """peer: sentence-transformers on as many pairs"""
    names = [names for names in _names_by_id().values() if len(names) > 1]
    pairs = [random.sample(random.choice(names), 2) for _ in range(steps * BATCH_SIZE)]
    _trainer(encoder := _encoder(backbone))(pairs)
    encoder.save("saved")


def finetune(backbone: str, steps: int) -> None:
    """peer: sentence-transformers, which links dev after each epoch and then test"""
    names, encoder = _names_by_id(), _encoder(backbone)
    train, mentions = _trainer(encoder), [mention for _, mention in _rows("test.csv")]
    for _ in range(EPOCHS):
        train([(mention, random.choice(names[id])) for id, mention in _rows("train.csv")])
        _link(encoder, mentions)
    _link(encoder, mentions)
    encoder.save("saved")


def tag(backbone: str, steps: int) -> None:
    """peer: transformers' pipeline for token classification"""
    from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

    model = AutoModelForTokenClassification.from_pretrained(backbone, id2label={0: "O", 1: "I-X"})
    model.classifier.bias.data[0] = 10  # It finds nothing, which spares it the grouping of spans.
    tokenizer = AutoTokenizer.from_pretrained(backbone, model_max_length=150)
    options = {"aggregation_strategy": "simple", "stride": 0, "batch_size": 32, "device": "cpu"}
    pipeline("token-classification", model, tokenizer=tokenizer, **options)(_lines("notes.txt"))


def _encoder(backbone: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(backbone, device="cpu")


def _link(encoder: Any, mentions: list[str]) -> None:
    from sentence_transformers import util

    names = list({name for _, name in _rows("names.csv")})
    vectors = (encoder.encode(texts, convert_to_tensor=True) for texts in (mentions, names))
    print(json.dumps(util.semantic_search(*vectors, top_k=5)))


def _trainer(encoder: Any) -> Callable[[Sequence[Sequence[str]]], None]:
    """Returns a bare loop over pairs, which is quicker than the library's own trainer."""
    import torch
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    loss = MultipleNegativesRankingLoss(encoder)
    optimizer = torch.optim.AdamW(encoder.parameters(), 1e-4, fused=True)

    def train(pairs: Sequence[Sequence[str]]) -> None:
        encoder.train()
        for first in range(0, len(pairs), BATCH_SIZE):
            sides = zip(*pairs[first : first + BATCH_SIZE], strict=True)
            loss([encoder.tokenize(list(side)) for side in sides], None).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def _names_by_id() -> dict[str, list[str]]:
    names = defaultdict(list)
    for id, name in _rows("names.csv"):
        names[id].append(name)
    return names


def _rows(file: str) -> list[list[str]]:
    return list(csv.reader(_lines(file)))[1:]


def _lines(file: str) -> list[str]:
    return Path(file).read_text("utf-8").splitlines()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
