"""Defines `embed`, `predict`, `link` and `annotate` as jobs, and the predictor that runs them.

A job is a small description that can be sent to a Ray worker. `job.start` loads its models and
returns a `Predictor`, which is the same for one file here and for a corpus on Ray. A stored corpus
is recognized by a job's class name and field names, so those must stay as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from keblm_ray.config.training import InferencePrecision
from keblm_ray.errors import InputError
from keblm_ray.inference.dictionaries import sources_of
from keblm_ray.inference.model import Label, Model, load, load_for_command, open_linker
from keblm_ray.inference.predicting_tasks import labels_pairs
from keblm_ray.inference.texts import Columns, Document, Row, TextReader, in_batches
from keblm_ray.linking.candidate import Link
from keblm_ray.model.backbone import Pooling
from keblm_ray.sources.dictionaries import name_source
from keblm_ray.store import Location

Json = dict[str, Any]
PredictBatch = Callable[[list[Any]], Any]
"""Takes texts or pairs of texts, and returns a prediction for each, as a `Model` does."""

_TEXT, _INTEGER, _REAL = pa.string(), pa.int64(), pa.float64()
_SPAN = {"start": _INTEGER, "end": _INTEGER, "type": _TEXT, "text": _TEXT}
_DECISION = {"confidence": _REAL, "decision": _TEXT}
_CANDIDATE = {"concept_id": _TEXT, "name": _TEXT, "score": _REAL, "label": _TEXT}
_CANDIDATE |= {"rank_score": _REAL, "ties": _INTEGER, "alt_ids": pa.list_(_TEXT)}
_LINKED_SPAN = _SPAN | {"concept_id": _TEXT, "label": _TEXT} | _DECISION | {"negated": pa.bool_()}
TRUNCATED = "truncated"
"""This key or column is true for a row that is longer than the model reads."""


@dataclass(frozen=True)
class InferenceJob(ABC):
    column_types: ClassVar[dict[str, pa.DataType]]
    """Gives the Arrow type of each key that `fields` may return."""

    model: str
    precision: InferencePrecision
    _: KW_ONLY
    tagger: str | None = None
    dictionaries: list[dict[str, Any]] | None = None
    """Holds the keys of each source of names."""

    @abstractmethod
    def bind(self, model: Model, device: str | None) -> PredictBatch:
        """Returns the model's method for this job, with the job's settings filled in."""

    def start(self, device: str | None) -> "Predictor":
        """Loads all that the job needs, and refuses what cannot work."""
        model = load_for_command(self.model, device, self.precision)
        predict = self.bind(model, device)
        predict([])
        model.truncation.warns = False  # The output marks those rows.
        return Predictor(self, model, predict)

    def reader(self, columns: Columns, document: Document | None) -> TextReader:
        """Returns the reader of this job's input, for what the user has said of it."""
        return TextReader(columns, document)

    def fields(self, text: Any, prediction: Any) -> Json:
        """Returns one prediction as JSON. By default it is a list of spans."""
        return {"spans": list(map(vars, prediction))}

    def columns(self, texts: list[Any], predictions: Any) -> dict[str, pa.Array]:
        rows = list(map(self.fields, texts, predictions))
        types = self.column_types
        return {key: pa.array([row[key] for row in rows], types[key]) for key in rows[0]}

    def position(self, row: Row) -> Json:
        """Returns the JSON that says which row of a file a prediction is for."""
        position = {"file": row.file, "line": row.line, "id": row.id}
        return {key: value for key, value in position.items() if value is not None}

    def with_absolute_paths(self) -> Self:
        """Returns the job as another node can open it. A name on the hub stays as it is."""
        model, tagger = _absolute(self.model), self.tagger and _absolute(self.tagger)
        return replace(self, model=model, tagger=tagger).with_downloads_in(None)

    def with_downloads_in(self, shared: Location | None) -> Self:
        """Returns the job with each downloaded dictionary in the cache, or copied to `shared`."""
        dictionaries = self.dictionaries and [
            keys | {"path": name_source(keys).for_workers(shared).path, "sha256": None}
            for keys in self.dictionaries
        ]
        return replace(self, dictionaries=dictionaries)

    def files(self) -> dict[str, Location]:
        """Returns the files that every node must see, by the names that errors give them."""
        files = {key: Location.of(name) for key, name in self.models().items()}
        for source in sources_of(self.dictionaries):
            files[f"--dictionary {source.public_path}"] = next(chain(*source.inputs())).location
        return {key: file for key, file in files.items() if file.exists()}

    def originals(self) -> list[Location]:
        """Returns the dictionaries' files and the models' folders, which answers may quote."""
        inputs = (source.inputs() for source in sources_of(self.dictionaries))
        files = [file.location for file in chain(*chain(*inputs))]
        folders = map(Location.of, self.models().values())
        return files + [folder for folder in folders if folder.exists()]

    def models(self) -> dict[str, str]:
        """Returns the names of the job's models, by the keys that errors give them."""
        return {"model": self.model} | ({"--tagger": self.tagger} if self.tagger else {})


@dataclass(frozen=True)
class Embed(InferenceJob):
    pooling: Pooling | None

    def bind(self, model: Model, device: str | None) -> PredictBatch:
        return partial(model.embed, pooling=self.pooling)

    def columns(self, texts: list[str], predictions: np.ndarray) -> dict[str, pa.Array]:
        width = predictions.shape[1]
        return {"vector": pa.FixedSizeListArray.from_arrays(predictions.ravel(), width)}


@dataclass(frozen=True)
class Predict(InferenceJob):
    column_types: ClassVar = {
        "spans": pa.list_(pa.struct(_SPAN)),
        "label": _TEXT,
        "probabilities": pa.map_(_TEXT, _REAL),
    }

    def bind(self, model: Model, device: str | None) -> PredictBatch:
        return model.predict

    def reader(self, columns: Columns, document: Document | None) -> TextReader:
        return TextReader(columns, document, self.labels_pairs())

    def fields(self, text: Any, prediction: Any) -> Json:
        is_label = isinstance(prediction, Label)
        return asdict(prediction) if is_label else super().fields(text, prediction)

    def labels_pairs(self) -> bool:
        from keblm_ray.model.loader import SavedModel  # It imports torch.

        return labels_pairs(SavedModel.from_pretrained(self.model, "model").manifest)


@dataclass(frozen=True)
class LinkMentions(InferenceJob):
    column_types: ClassVar = {
        "mention": _TEXT,
        "candidates": pa.list_(pa.struct(_CANDIDATE)),
        **_DECISION,
    }

    top: int
    pooling: Pooling | None
    accept_at: float | None
    """Accepted mentions should have this precision. With None, nothing is decided."""

    def bind(self, model: Model, device: str | None) -> PredictBatch:
        link = partial(model.decide, accept_at=self.accept_at) if self.accept_at else model.link
        return partial(link, dictionary=self.dictionaries, top=self.top, pooling=self.pooling)

    def reader(self, columns: Columns, document: Document | None) -> TextReader:
        return TextReader(columns, "line")  # No file is one mention.

    def cuts_any(self, model: Model, mentions: Iterable[str]) -> bool:
        with open_linker(model, self.dictionaries, self.pooling) as opened:
            return any(any(opened.is_cut(texts)) for texts in in_batches(mentions))

    def fields(self, text: str, prediction: Any) -> Json:
        if isinstance(prediction, Link):
            return {"mention": text, **asdict(prediction)}
        return {"mention": text, "candidates": list(map(asdict, prediction))}


@dataclass(frozen=True)
class Annotate(InferenceJob):
    column_types: ClassVar = {"text": _TEXT, "spans": pa.list_(pa.struct(_LINKED_SPAN))}

    accept_at: float
    nested: bool = False
    with_text: bool = False

    def bind(self, model: Model, device: str | None) -> PredictBatch:
        try:
            tagger = (
                load(self.tagger, device=device, precision=self.precision) if self.tagger else None
            )
        except InputError as error:
            raise InputError(str(error).replace("model: ", "--tagger: ", 1)) from None
        return lambda texts: model.annotate(
            texts, tagger, self.dictionaries, accept_at=self.accept_at, nested=self.nested
        )

    def fields(self, text: str, prediction: Any) -> Json:
        return ({"text": text} if self.with_text else {}) | super().fields(text, prediction)

    def position(self, row: Row) -> Json:
        """Gives a document without an id the number of its line as one."""
        return {"id": str(row.line)} | super().position(row)


@dataclass
class Predictor:
    """Predicts one batch at a time, for a job whose models are loaded."""

    job: InferenceJob
    model: Model
    predict: PredictBatch
    truncated: int = 0
    """Counts the rows that were cut so far."""

    def run(self, inputs: list[Any]) -> tuple[Any, list[bool]]:
        """Returns the predictions, and says of each input whether it was cut."""
        predictions, cut = self.predict(inputs), set(self.model.truncation.rows)
        self.truncated += len(cut)
        return predictions, [place in cut for place in range(len(inputs))]

    def columns(self, rows: list[list[str]]) -> dict[str, pa.Array]:
        inputs = _inputs(rows)
        predictions, is_cut = self.run(inputs)
        columns = self.job.columns(inputs, predictions)
        # A tagger reads any text whole.
        return columns if "spans" in columns else columns | {TRUNCATED: pa.array(is_cut)}

    def fields(self, inputs: list[Any]) -> Iterator[Json]:
        for text, prediction, is_cut in zip(inputs, *self.run(inputs), strict=True):
            yield self.job.fields(text, prediction) | ({TRUNCATED: True} if is_cut else {})

    def records(self, rows: Iterable[Row]) -> Iterator[Json]:
        """Predicts any number of rows, and yields JSON for each."""
        for batch in in_batches(rows, size=Row.size):
            answers = self.fields(_inputs([row.texts for row in batch]))
            for row, fields in zip(batch, answers, strict=True):
                yield self.job.position(row) | fields


def _inputs(rows: list[list[str]]) -> list[Any]:
    return [texts if len(texts) > 1 else texts[0] for texts in rows]


def _absolute(model: str) -> str:
    folder = Location.of(model)
    return folder.uri if folder.is_local and folder.exists() else model
