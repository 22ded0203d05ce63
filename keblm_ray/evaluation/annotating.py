"""Predicts a task of annotation with a model that finds spans, by calling `Model.annotate`."""

from keblm_ray.inference.model import Model
from keblm_ray.tasks.annotation import Annotation, Spans
from keblm_ray.tasks.evaluator import Evaluator


def annotate_split(evaluator: Evaluator, model: Model, tagger: Model | None = None) -> list[Spans]:
    task = evaluator.task
    assert isinstance(task, Annotation)
    texts = [example.text for example in evaluator.data.splits[evaluator.split]]
    dictionary = task.dictionary.model_dump()
    found = model.annotate(texts, tagger, dictionary, nested=task.nested)
    keys = "start", "end", "type", "concept_id"  # Predictions are stored, so they hold no text.
    return [[{key: getattr(span, key) for key in keys} for span in spans] for spans in found]
