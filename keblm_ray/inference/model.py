"""A model that is loaded once, and then answers."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast, get_args, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from keblm_ray.errors import InputError
from keblm_ray.inference.answers import MAX_TOP, Candidate, Explanation, Label, Span
from keblm_ray.inference.index import Index, Spelling
from keblm_ray.inference.texts import checked, in_blocks
from keblm_ray.model.bundle import open_bundle
from keblm_ray.model.device import choose_device
from keblm_ray.model.mixture import fusion_weights
from keblm_ray.model.stack import Stack
from keblm_ray.model.view import NotFinite, Pooling
from keblm_ray.tasks.examples import Passage
from keblm_ray.tasks.grid import TASKS
from keblm_ray.tasks.name_sources import name_source
from keblm_ray.tasks.pairs import Pairs
from keblm_ray.tasks.tagging import Tagging

PathOrUri = str | os.PathLike[str]


def load(model: PathOrUri, *, device: str | None = None) -> "Model":
    """Open a run, a fine-tuning, a model folder or a Hugging Face encoder, by path, URI or name.

    `device` is torch's, such as "cpu" or "cuda:1". By default it is a GPU if there is one.
    """
    return Model(os.fspath(model), choose_device(device))


class Model:
    """Only `load` makes one. It computes in float32, with its fusion folded once."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._bundle = bundle = open_bundle(name, key="model")
        self._fingerprint = bundle.fingerprint  # Now: its folder may later hold another model.
        tuned = bundle.manifest.finetuned
        self._labels = tuned.labels if tuned else []
        # Only the keys that answers depend on were stored, and only those are read here.
        settings: dict[str, Any] = tuned.settings if tuned else {}
        self._task = TASKS[tuned.task].model_construct(**settings) if tuned else None
        self._spelling = Spelling.of(self._task)
        with torch.random.fork_rng(devices=[]):  # New layers draw from the caller's random state.
            width = bundle.backbone.shape.width
            head = self._task.head(width, self._labels) if self._task else nn.Identity()
            self._stack = Stack(bundle, head, device)
        if self._labels:
            self._stack.load_head()
        self._view = self._stack.for_inference()

    def __repr__(self) -> str:
        return f"keblm_ray.load({self._bundle.name!r})"

    @property
    def width(self) -> int:
        """The length of a vector."""
        return self._bundle.backbone.shape.width

    @property
    def task(self) -> str | None:
        """What it was fine-tuned for: "linking", "pairs" or "tagging"."""
        return self._task.task if self._task else None

    def embed(self, texts: Iterable[str], *, pooling: Pooling | None = None) -> NDArray[np.float32]:
        """A row for each text: its first token's last hidden state, or the mean of all tokens'.

        `pooling` is by default that of a fine-tuned linker, and else "first". A text is cut at the
        backbone's limit.
        """
        pooling, limit = self._pooling(pooling), self._view.tokenizer.max_length
        vectors = [np.empty((0, self.width), np.float32)]
        with self._answering():
            for block in in_blocks(checked(texts)):
                vectors.append(self._view.vectors(block, pooling, limit).cpu().numpy())
        return np.concatenate(vectors)

    def link(
        self,
        mentions: Iterable[str],
        dictionary: PathOrUri | Mapping[str, Any],
        *,
        top: int = 5,
        pooling: Pooling | None = None,
    ) -> list[list[Candidate]]:
        """For each mention, the `top` concepts with the nearest names, best first.

        `dictionary` is a path, or the keys of a recipe's source. Its vectors are cached on disk.
        """
        if top not in range(1, MAX_TOP + 1):
            raise InputError(f"top: it should be a whole number from 1 to {MAX_TOP:,}.")
        blocks = in_blocks(checked(mentions))
        spelling = self._spelling._replace(pooling=self._pooling(pooling))
        with self._answering():
            index = Index.open(name_source(dictionary), self._view, self._fingerprint, spelling)
            return [candidates for block in blocks for candidates in index.search(block, int(top))]

    @overload
    def predict(self, inputs: Iterable[str]) -> list[list[Span]]: ...

    @overload
    def predict(self, inputs: Iterable[tuple[str, str]]) -> list[Label]: ...

    def predict(self, inputs: Iterable[Any]) -> list[list[Span]] | list[Label]:
        """A tagger takes texts, and gives the spans in each. A model for pairs labels each pair."""
        with self._answering():
            if isinstance(task := self._predictor(), Tagging):
                blocks = in_blocks(checked(inputs))
                return [spans for block in blocks for spans in self._tag(task, block)]
            pairs = in_blocks(map(_as_pair, inputs), size=lambda pair: sum(map(len, pair)))
            return [label for block in pairs for label in self._label(task, block)]

    def explain(self, text: str) -> Explanation:
        """The weight of each adapter in the fusion, for each token and layer."""
        if self._stack.route is None:
            raise InputError(f"{self._bundle.name} has no adapters, so no fusion to explain.")
        [text], tokenizer = checked([text]), self._view.tokenizer
        batch = tokenizer([text], tokenizer.max_length)
        weights = fusion_weights(self._stack.model, self._stack.route, batch)
        return Explanation(
            tokens=tokenizer.spell(text),
            adapters=list(self._bundle.adapters),
            weights=weights.tolist(),
        )

    def _predictor(self) -> Pairs | Tagging:
        if not isinstance(self._task, Pairs | Tagging):
            raise InputError(
                f"{self._bundle.name} has no head to predict with. Fine-tune it on a task of pairs "
                "or tagging, or use link."
            )
        return self._task

    def _tag(self, task: Tagging, texts: list[str]) -> list[list[Span]]:
        passages = [Passage.of_text("", "", text, []) for text in texts]
        found = task.spans_in(passages, self._view, self._labels)
        return [
            [Span(start=a, end=b, type=type, text=text[a:b]) for a, b, type in spans]
            for text, spans in zip(texts, found, strict=True)
        ]

    def _label(self, task: Pairs, pairs: list[tuple[str, str]]) -> list[Label]:
        rows = task.logits(pairs, self._view).softmax(1).tolist()
        classes = [
            dict(zip(self._labels, row, strict=True)) if "".join(pair).strip() else {}
            for pair, row in zip(pairs, rows, strict=True)
        ]
        return [
            Label(label=max(own, key=own.__getitem__, default=None), probabilities=own)
            for own in classes
        ]

    def _pooling(self, asked: str | None) -> Pooling:
        if asked not in (None, *get_args(Pooling)):
            raise InputError("pooling: it should be first or mean.")
        return cast(Pooling, asked or self._spelling.pooling)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.autocast(self._stack.device.type, enabled=False):
                yield
        except NotFinite as error:
            raise InputError(f"{self._bundle.name}: {error}.") from None


def _as_pair(pair: Any) -> tuple[str, str]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError("This model labels pairs: give it a list of (first, second).")
    first, second = checked(pair)
    return first, second
