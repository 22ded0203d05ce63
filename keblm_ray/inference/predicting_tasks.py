"""Tells what a fine-tuned model predicts. Only a task with a head needs torch for that."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from keblm_ray.model.manifest import Manifest
from keblm_ray.tasks.examples import Passage

if TYPE_CHECKING:
    from torch import Tensor

    from keblm_ray.model.encoder import Encoder


@runtime_checkable
class SpanTask(Protocol):
    """The models of such a task find spans in a text."""

    def spans_in(self, passages: list[Passage], encoder: "Encoder", types: list[str]) -> list: ...


@runtime_checkable
class PairTask(Protocol):
    """The models of such a task give a label to a pair of texts."""

    def logits(self, pairs: Sequence[tuple[str, str]], encoder: "Encoder") -> "Tensor": ...


def finds_spans(manifest: Manifest) -> bool:
    """Says whether `annotate` uses this model's own spans, and not the matcher's."""
    return manifest.finder is not None or _was_tuned_on(manifest, SpanTask)


def labels_pairs(manifest: Manifest) -> bool:
    return _was_tuned_on(manifest, PairTask)


def _was_tuned_on(manifest: Manifest, kind: type) -> bool:
    if not manifest.finetuned or manifest.finetuned.task == "linking":
        return False
    from keblm_ray.tasks.base import TASKS

    return issubclass(TASKS[manifest.finetuned.task], kind)
