"""Scores whether the cosine of two terms ranks their pairs as people have rated them."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from keblm_ray.config.training import Length
from keblm_ray.errors import InputError
from keblm_ray.linking.index import TfIdf, Trigrams
from keblm_ray.linking.normalization import normalize
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.encoder import Encoder
from keblm_ray.sources.reading.records import Column, TableKeys
from keblm_ray.tasks.base import FinalPredictions, Floats, Task, TaskData
from keblm_ray.tasks.evaluator import Evaluator
from keblm_ray.tasks.examples import RatedPair
from keblm_ray.tasks.formats import SplitFiles, records

DIGITS = 6
"""Cosines are rounded to these, since rounding errors would break the ties between equal terms."""
Ratings = TaskData[RatedPair]


class Similarity(TableKeys, Task[RatedPair]):
    """Predicts the cosine of each pair of terms. It cannot be fine-tuned on."""

    metrics = ("spearman",)
    prediction_keys = frozenset({"max_length", "pooling", "strip_punctuation"})

    task: Literal["similarity"] = "similarity"
    format: Literal["table"] = "table"
    train: None = None
    columns: dict[Literal["id", "text1", "text2", "rating"], Column] = Field({})
    """Maps our columns to their names in the files, or to their positions from 1."""
    strip_punctuation: bool = True
    pooling: Pooling | None = None
    """By default the model's own pooling is used."""
    max_length: Length = 64

    def read_examples(self, split: str, files: SplitFiles) -> Iterable[RatedPair]:
        return records.read_ratings(files, self.columns, self)

    def read(self, labels: list[str] | None = None) -> Ratings:
        data = super().read()
        for name, pairs in data.splits.items():
            if len({pair.rating for pair in pairs}) < 2:
                raise InputError(f"{name}: all its pairs have one rating, so none ranks higher.")
            data.notes.append(f"{name}: {len(pairs):,} rated pairs.")
        return data

    def texts(self, data: Ratings, split: str) -> list[str]:
        """Returns the two terms of each pair in turn, normalized as the linker's names are."""
        terms = (term for pair in data.splits[split] for term in (pair.first, pair.second))
        return [normalize(term, self.strip_punctuation) for term in terms]

    def predict(self, encoder: Encoder, data: Ratings, split: str) -> list[float]:
        assert self.pooling is not None
        texts = self.texts(data, split)
        vectors = encoder.embed(texts, self.pooling, self.max_length).double().numpy()
        return (vectors[::2] * vectors[1::2]).sum(1).round(DIGITS).tolist()

    def predict_tfidf(self, data: Ratings, split: str) -> list[float]:
        return _tfidf_cosines(self.texts(data, split)).round(DIGITS).tolist()

    def counts(self, data: Ratings, split: str, predictions: Sequence[float]) -> Floats:
        """Returns the moments of the ranks, whose correlation is Spearman's rho."""
        x = _centred_ranks([pair.rating for pair in data.splits[split]])
        y = _centred_ranks(predictions)
        return np.stack([np.ones_like(x), x, y, x * x, y * y, x * y], axis=1)

    def measure(self, totals: Floats) -> dict[str, Floats]:
        """A model that gives every pair the same cosine scores 0."""
        n, x, y, xx, yy, xy = np.moveaxis(totals, -1, 0)
        variances = np.maximum((n * xx - x * x) * (n * yy - y * y), 1e-12)
        return {"spearman": (n * xy - x * y) / np.sqrt(variances)}

    def summarize(
        self, data: Ratings, split: str, scores: dict[str, float], final: FinalPredictions
    ) -> dict[str, float]:
        tfidf = Evaluator(self, data, split).evaluate(None)
        return scores | {"tfidf_spearman": tfidf["spearman"], "pairs": len(data.splits[split])}


def _centred_ranks(values: Sequence[float]) -> Floats:
    """Returns ranks around zero. Equal values share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[place] - len(values) / 2


def _tfidf_cosines(texts: list[str]) -> Floats:
    """Returns the cosine of each even text with the next. The IDF is that of the distinct texts."""
    weigh = TfIdf.of([Trigrams.count(list(set(texts)))])
    both = weigh(Trigrams.count(texts))
    pair, side = np.divmod(both.rows, 2)
    keys, weights = pair * len(both.trigrams) + both.columns, both.weights.astype(np.float64)
    _, left, right = np.intersect1d(keys[side == 0], keys[side == 1], return_indices=True)
    products = weights[side == 0][left] * weights[side == 1][right]
    return np.bincount(pair[side == 0][left], products, len(texts) // 2).astype(np.float64)
