"""Defines the lists that a model returns. They become a DataFrame, and draw themselves.

pandas and the templates are imported only when they are used, so that `link` starts quickly.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar

from keblm_ray.inference.span_files import sentences_of
from keblm_ray.inference.spans import LinkedSpan, Span
from keblm_ray.linking.candidate import Candidate, Link

if TYPE_CHECKING:
    import pandas as pd


T = TypeVar("T")
S = TypeVar("S", bound=Span)
Row = dict[str, Any]

# A column has one type whatever is missing, so that no offset turns into a float.
_CANDIDATE = {"concept_id": "string", "label": "string", "name": "string", "score": "float64"}
_CANDIDATE |= {"rank_score": "float64", "ties": "Int64", "alt_ids": "object"}
_DECISION = {"decision": "string", "confidence": "float64"}
_CONCEPT = {"concept_id": "string", "label": "string", "negated": "boolean"}
_PLACE = {"type": "string", "start": "Int64", "end": "Int64"}


class Results(list[T]):
    """Has an answer for each input of a call, in order, and is a plain list in all else."""

    _inputs: Sequence[Any] = ()
    _answers: Sequence[T] = ()
    _index: Any = ()
    """Holds the labels of the Series that the inputs came in, or else their positions."""

    @classmethod
    def of(cls, answers: Iterable[T], inputs: Sequence[Any], given: object) -> Self:
        """`given` is what the caller passed, and `inputs` are the texts that it held."""
        results = cls(answers)
        results._inputs, results._answers = inputs, tuple(results)
        results._index = given.index if hasattr(given, "iloc") else range(len(inputs))  # type: ignore[attr-defined]
        return results

    def __getitem__(self, place: SupportsIndex | slice) -> Any:
        item = super().__getitem__(place)
        if not isinstance(place, slice):
            return item
        part = type(self)(item)  # type: ignore[arg-type]
        part._inputs, part._index = self._inputs[place], self._index[place]
        part._answers = self._answers[place]
        return part

    def _frame(self, rows: Sequence[list[Row]], types: dict[str, str]) -> "pd.DataFrame":
        """Takes the rows of each input. One that has none gets an empty row, to keep its place."""
        import pandas as pd

        first = set(map(id, self._answers))
        pairs = zip(self, self._answers, strict=False)
        is_reordered = any(now is not then and id(now) in first for now, then in pairs)
        if is_reordered or len(self) != len(self._inputs):
            raise ValueError("This list has been changed, so it no longer matches its inputs.")
        rows = [of_input or [{}] for of_input in rows]
        flat = [row for of_input in rows for row in of_input]
        frame = pd.DataFrame(
            {name: pd.Series([row.get(name) for row in flat], dtype=types[name]) for name in types}
        )
        index = self._index if isinstance(self._index, pd.Index) else pd.Index(self._index)
        return frame.set_axis(index.repeat(list(map(len, rows))) if flat else index)


class Candidates(Results[list[Candidate]]):
    """Holds what `Model.link` returns."""

    def to_frame(self, all_candidates: bool = False) -> "pd.DataFrame":
        """Returns a row for each mention with its best candidate, or else for each candidate."""
        answers = zip(self._inputs, self, strict=False)
        rows = [_candidate_rows(mention, found, all_candidates) for mention, found in answers]
        return self._frame(rows, _candidate_types(all_candidates))


class Links(Results[Link]):
    """Holds what `Model.decide` returns."""

    def to_frame(self, all_candidates: bool = False) -> "pd.DataFrame":
        """Returns the rows of `Candidates`, with each mention's decision in the first of them."""
        rows = []
        for mention, link in zip(self._inputs, self, strict=False):
            first, *others = _candidate_rows(mention, link.candidates, all_candidates)
            rows.append([first | vars(link), *others])
        return self._frame(rows, _candidate_types(all_candidates) | _DECISION)


@dataclass(frozen=True, kw_only=True)
class Label:
    """Gives the class of a pair of texts. A pair of two empty texts has none."""

    label: str | None
    probabilities: dict[str, float]


class Labels(Results[Label]):
    """Holds what `Model.predict` returns for pairs of texts."""

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each pair, with its `label` and a `probability_X` for each label X."""
        chances = [
            {f"probability_{label}": chance for label, chance in answer.probabilities.items()}
            for answer in self
        ]
        rows = [[{"label": answer.label} | row] for answer, row in zip(self, chances, strict=True)]
        columns = dict.fromkeys(next(filter(None, chances), {}), "float64")
        return self._frame(rows, {"label": "string"} | columns)


class SpansOfText(list[S]):
    """Holds the spans of one text, and draws that text with them."""

    _text = ""

    @classmethod
    def of(cls, spans: Iterable[S], text: str) -> Self:
        marked = cls(spans)
        marked._text = text
        return marked

    def _record(self, id: object = "") -> Row:
        return {"id": str(id), "text": self._text, "spans": list(map(vars, self))}

    def _repr_html_(self) -> str:
        from keblm_ray.report.documents import draw_documents

        return draw_documents([self._record()], 1)


class Spans(Results[list[S]]):
    """Holds what `Model.predict` returns for a tagger."""

    @classmethod
    def of(cls, answers: Iterable[list[S]], inputs: Sequence[str], given: object) -> Self:
        return super().of(map(SpansOfText.of, answers, inputs), inputs, given)

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each span, under its text's index. A text without any has one too."""
        return self._frame([list(map(vars, spans)) for spans in self], {"text": "string"} | _PLACE)

    def _repr_html_(self) -> str | None:
        from keblm_ray.report.documents import draw_documents

        if len(self) != len(self._inputs) or not all(isinstance(s, SpansOfText) for s in self):
            return None  # The caller has changed the list, which is then shown as any other.
        records = map(SpansOfText._record, self, self._index)  # type: ignore[arg-type]
        return draw_documents(records, len(self))


class Annotations(Spans[LinkedSpan]):
    """Holds what `Model.annotate` returns."""

    def to_frame(self, with_text: bool = False) -> "pd.DataFrame":
        """Returns the sheet of `annotate --out`, where a text without spans has an empty row.

        With `with_text`, each sentence without a span has a row, which a tagger needs to learn.
        """
        rows = [
            [row | {"id": str(id)} for row in _span_rows(text, spans, with_text) or [{}]]
            for id, text, spans in zip(self._index, self._inputs, self, strict=False)
        ]
        types = {"text": "string"} | _CONCEPT | _DECISION | {"sentence": "string"} | _PLACE
        types["sentence_start"] = "Int64"
        # The column keeps a document's rows together after `reset_index`, or in a file.
        has_id = "id" in getattr(self._index, "names", ())
        return self._frame(rows, types if has_id else types | {"id": "string"})


def _candidate_rows(mention: str, candidates: list[Candidate], all_of_them: bool) -> list[Row]:
    ranked = enumerate(candidates if all_of_them else candidates[:1], start=1)
    rows = [vars(candidate) | {"rank": rank} for rank, candidate in ranked]
    return [row | {"mention": mention or None} for row in rows or [{}]]


def _candidate_types(has_rank: bool) -> dict[str, str]:
    return {"mention": "string"} | ({"rank": "Int64"} if has_rank else {}) | _CANDIDATE


def _span_rows(text: str, spans: list[LinkedSpan], with_text: bool) -> list[Row]:
    sentences = sentences_of(text, list(map(vars, spans))) if spans or with_text else ()
    return [
        span | {"sentence": sentence, "sentence_start": start}
        for start, sentence, inside in sentences
        for span in inside or [{}] * with_text
    ]
