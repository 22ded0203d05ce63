"""Linking without a model, by our scorer: `python -m benchmarks.strings TASK [KEY=VALUE ...]`."""

import sys
from collections.abc import Iterator

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from keblm_ray.finetune.grid import load_grid
from keblm_ray.linking.dictionary import Dictionary
from keblm_ray.store import Location
from keblm_ray.tasks.linking import TOP, Linking


def exact_match(texts: list[str], dictionary: Dictionary) -> Iterator[list[int]]:
    return (dictionary.rows_named.get(text, [])[:TOP] for text in texts)


def trigram_tf_idf(texts: list[str], dictionary: Dictionary) -> Iterator[list[int]]:
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3))
    names = vectorizer.fit_transform(dictionary.names).T.tocsr()
    for query in vectorizer.transform(texts):
        yield np.argsort(-(query @ names).toarray()[0], kind="stable")[:TOP].tolist()


def main(file: str, *overrides: str) -> None:
    task = load_grid(Location.of(file), overrides).task
    assert isinstance(task, Linking)
    corpus = task.read()
    mentions, dictionary = corpus.splits["test"], corpus.dictionaries["test"]
    texts = sorted({part for mention in mentions for part in mention.parts})
    for method in (exact_match, trigram_tf_idf):
        found = {
            text: {"candidates": [{"concept_id": dictionary.concepts[row]} for row in rows]}
            for text, rows in zip(texts, method(texts, dictionary), strict=True)
        }
        scores = task.score(corpus, "test", [[found[p] for p in each.parts] for each in mentions])
        print(method.__name__, *(f"{name} {100 * score:.1f}" for name, score in scores.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
