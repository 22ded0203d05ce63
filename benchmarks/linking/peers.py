"""Runs another linker as its manual shows, in an environment that lacks keblm_ray.

`peers.py NAME FILE` reads a job from the file, and overwrites it with the result.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

Names = list[tuple[str, str]]
Link = Callable[[list[str]], Sequence[str | None]]
Index = Callable[[Names], Link]
"""Each function below imports and loads a linker, which is not timed, and returns an `Index`."""


def tf_idf(model: str) -> Index:
    from sklearn.feature_extraction.text import TfidfVectorizer

    def index(names: Names) -> Link:
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3))
        matrix = vectorizer.fit_transform([name for _, name in names]).T.tocsr()

        def link(mentions: list[str]) -> list[str]:
            scores = (vectorizer.transform(mentions) @ matrix).toarray()
            return [names[row][0] for row in scores.argmax(1)]

        return link

    return index


def scispacy(model: str) -> Index:
    from scispacy.linking import EntityLinker
    from scispacy.linking_utils import Entity, KnowledgeBase

    def index(names: Names) -> Link:
        aliases = defaultdict(list)
        for id, name in names:
            aliases[id].append(name)
        entities = [Entity(id, texts[0], texts[1:]) for id, texts in aliases.items()]
        linker = EntityLinker.from_kb(KnowledgeBase(entities))

        def link(mentions: list[str]) -> list[str | None]:
            found = linker.candidate_generator(mentions, linker.k)
            best = (
                max(candidates, key=lambda entry: max(entry.similarities), default=None)
                for candidates in found
            )
            return [candidate.concept_id if candidate else None for candidate in best]

        return link

    return index


def sentence_transformers(model: str) -> Index:
    from sentence_transformers import SentenceTransformer, util

    encoder = SentenceTransformer(model, device="cpu")
    encode = partial(encoder.encode, convert_to_tensor=True)  # Larger batches are no faster.

    def index(names: Names) -> Link:
        id_of = {name: id for id, name in reversed(names)}
        ids, vectors = list(id_of.values()), encode(list(id_of))

        def link(mentions: list[str]) -> list[str]:
            found = util.semantic_search(encode(mentions), vectors, top_k=5)
            return [ids[hits[0]["corpus_id"]] for hits in found]

        return link

    return index


def main(name: str, file: Path) -> None:
    job = json.loads(file.read_text())
    index = globals()[name.replace("-", "_")](job["model"])
    start = time.perf_counter()
    link = index(job["names"])
    indexed = time.perf_counter()
    ids = link(job["mentions"])
    seconds = {"index_seconds": indexed - start, "link_seconds": time.perf_counter() - indexed}
    file.write_text(json.dumps({"ids": ids, **seconds}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
