"""Similarity: the cosine of two terms should rank their pairs as people have rated them."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, JsonValue

from keblm_ray.config.training import Length
from keblm_ray.errors import InputError
from keblm_ray.linking.mentions import normalize
from keblm_ray.linking.ngrams import TfIdf, Trigrams
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder
from keblm_ray.model.saved import SavedModel
from keblm_ray.reading.keys import Column, TableKeys
from keblm_ray.tasks.examples import RatedPair
from keblm_ray.tasks.formats import table
from keblm_ray.tasks.formats.splits import SplitFiles
from keblm_ray.tasks.labelled import Corpus, Floats, Labelled

DIGITS = 6
"""Of a cosine. Beyond them is rounding, which would break the ties between equal terms."""


class Similarity(TableKeys, Labelled[RatedPair]):
    metrics = ("spearman",)
    value_before_added: ClassVar[dict[str, JsonValue]] = {}

    task: Literal["similarity"] = "similarity"
    format: Literal["table"] = "table"
    train: None = None
    columns: dict[Literal["id", "text1", "text2", "rating"], Column] = Field({})
    """What the files call our columns, or their positions from 1."""
    strip_punctuation: bool = True
    pooling: Pooling | None = None
    """By default the model's own."""
    max_length: Length = 64

    def for_model(self, saved: SavedModel) -> Self:
        return self.model_copy(update={"pooling": self.pooling or saved.pooling})

    def read(self, labels: list[str] | None = None) -> Corpus[RatedPair]:
        corpus = self._read_splits()
        for name, pairs in corpus.splits.items():
            if len({pair.rating for pair in pairs}) < 2:
                raise InputError(f"{name}: all its pairs have one rating, so none ranks higher.")
            corpus.notes.append(f"{name}: {len(pairs):,} rated pairs.")
        return corpus

    def texts(self, corpus: Corpus[RatedPair], split: str) -> list[str]:
        """Each pair's two, spelt as the linker spells names."""
        both = (text for pair in corpus.splits[split] for text in (pair.first, pair.second))
        return [normalize(text, self.strip_punctuation) for text in both]

    def predict(
        self, encoder: Encoder | None, corpus: Corpus[RatedPair], split: str
    ) -> list[float]:
        """Each pair's cosine. Without an encoder, that of their trigrams' TF-IDF."""
        texts = self.texts(corpus, split)
        if encoder:
            assert self.pooling is not None
            vectors = encoder.embed(texts, self.pooling, self.max_length).double().numpy()
            cosines = (vectors[::2] * vectors[1::2]).sum(1)
        else:
            cosines = _tf_idf_cosines(texts)
        return cosines.round(DIGITS).tolist()

    def beside_tfidf(
        self, encoder: Encoder, corpus: Corpus[RatedPair], split: str
    ) -> dict[str, float]:
        """As `evaluate` prints them."""
        own, tfidf = (
            self.score(corpus, split, self.predict(x, corpus, split)) for x in (encoder, None)
        )
        return own | {"tfidf_spearman": tfidf["spearman"], "pairs": len(corpus.splits[split])}

    def counts(self, corpus: Corpus[RatedPair], split: str, answers: Sequence[float]) -> Floats:
        """Spearman's rho is the correlation of ranks, which follows from the sums of these."""
        x = _centred_ranks([pair.rating for pair in corpus.splits[split]])
        y = _centred_ranks(answers)
        return np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        """A model that gives every pair one cosine scores 0."""
        n, x, y, xx, yy, xy = np.moveaxis(totals, -1, 0)
        variances = np.maximum((n * xx - x * x) * (n * yy - y * y), 1e-12)
        return {"spearman": (n * xy - x * y) / np.sqrt(variances)}

    def _examples(self, split: str, files: SplitFiles) -> Iterable[RatedPair]:
        return table.read_ratings(files, self.columns, self)


def _centred_ranks(values: Sequence[float]) -> Floats:
    """Equal values share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[place] - len(values) / 2


def _tf_idf_cosines(texts: list[str]) -> Floats:
    """Of each even text with the next. How rare a trigram is follows from the distinct texts."""
    weigh = TfIdf([Trigrams.count(list(set(texts)))])
    both = weigh(Trigrams.count(texts))
    pair, side = np.divmod(both.rows, 2)
    keys, weights = pair * len(both.trigrams) + both.columns, both.weights.astype(np.float64)
    _, left, right = np.intersect1d(keys[side == 0], keys[side == 1], return_indices=True)
    products = weights[side == 0][left] * weights[side == 1][right]
    return np.bincount(pair[side == 0][left], products, len(texts) // 2).astype(np.float64)
