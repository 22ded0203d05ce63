"""One fine-tuning: one model, one point of the grid, one seed. It needs no Ray."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from keblm_ray.model.bundle import Bundle
from keblm_ray.model.device import autocast, choose_device
from keblm_ray.model.parameters import copy_weights, load_weights, set_dropout, trainable
from keblm_ray.model.view import NotFinite, View, finite
from keblm_ray.record import Record
from keblm_ray.storage import Location
from keblm_ray.tasks.base import Answer, Corpus, Task

if TYPE_CHECKING:
    from keblm_ray.model.stack import Stack

log = logging.getLogger(__name__)


class History(Record):
    """A trial so far, and at its end. A diverged one keeps its best epoch before that."""

    dev: list[dict[str, float]] = Field([])
    """The scores after each epoch."""
    best: int | None = None
    """An index into `dev`."""
    answers: list[Answer] = Field([])
    """On dev, at the best epoch."""
    steps: int = 0
    seconds: float = 0
    diverged: bool = False


class Answers(Record):
    answers: list[Answer]


@dataclass(frozen=True)
class Trial:
    label: str
    task: Task
    bundle: Bundle
    folder: Location
    """Named by a fingerprint of the model, the settings, and the train and dev splits."""

    @property
    def is_done(self) -> bool:
        return (self.folder / "result.json").exists()

    def history(self) -> History:
        return History.read(self.folder / "result.json")

    def test_file(self, fingerprint: str) -> Location:
        return self.folder / f"test-{fingerprint}.json"

    def train(self, corpus: Corpus) -> None:
        """Goes on from the checkpoint, if there is one. The test split is never read."""
        Tuner(self, corpus).run()

    def test(self, corpus: Corpus, fingerprint: str) -> None:
        with inference(self.trained(corpus), self.task) as model:
            answers = self.task.predict(model, corpus, "test")
        Answers(answers=answers).write(self.test_file(fingerprint))

    def untrained(self, corpus: Corpus) -> "Stack":
        stack = load_stack(self.task, self.bundle, corpus)
        stack.unfreeze(fusion_only=self.task.tune == "fusion")
        return stack

    def trained(self, corpus: Corpus) -> "Stack":
        stack = self.untrained(corpus)
        if self.history().steps:
            stored = safetensors.torch.load((self.folder / "best.safetensors").read_bytes())
            load_weights(trainable(stack), stored)
        return stack


def load_stack(task: Task, bundle: Bundle, corpus: Corpus) -> "Stack":
    """With a new head. One seed gives every model of one width the same head."""
    from keblm_ray.model.stack import Stack

    torch.manual_seed(task.seed)
    head = task.head(bundle.backbone.shape.width, corpus.labels)
    return Stack(bundle, head, choose_device())


@contextmanager
def inference(stack: "Stack", task: Task) -> Iterator[View]:
    with torch.no_grad(), autocast(stack.device, task.precision):
        yield stack.for_inference()


class Tuner:
    """The loop. All that is random in an epoch follows from the seed and the epoch's number."""

    def __init__(self, trial: Trial, corpus: Corpus) -> None:
        self.trial, self.task, self.corpus = trial, trial.task, corpus
        self.stack = trial.untrained(corpus)
        if self.task.dropout is not None:
            set_dropout(self.stack, self.task.dropout)
        self.weights, self.optimizer = trainable(self.stack), self._optimizer()
        self.lessons = self.task.lessons(corpus, trial.bundle.backbone.tokenizer)
        per_epoch = math.ceil(len(self.lessons) / self.task.batch_size)
        planned = self.task.steps or math.ceil(self.task.epochs * per_epoch)
        self.steps = planned if self.weights else 0
        self.history, self.best = History(), dict[str, Tensor]()
        self.checkpoint = trial.folder / "checkpoint.safetensors"

    def run(self) -> None:
        if self.checkpoint.exists():
            self._restore()
        self.history.seconds -= (stored := time.monotonic())
        try:
            with inference(self.stack, self.task) as model:
                if not self.steps:
                    self._score(model)
            while self.history.steps < self.steps:
                self._train_epoch(model)
                with inference(self.stack, self.task) as model:
                    self._score(model)
                is_due = time.monotonic() - stored >= 60 * self.task.checkpoint_minutes
                if is_due and self.history.steps < self.steps:
                    self._store(stored := time.monotonic())
        except NotFinite:
            self.history.diverged = True
        self.history.seconds += time.monotonic()
        if self.steps and self.best:
            (self.trial.folder / "best.safetensors").write_bytes(safetensors.torch.save(self.best))
        self.history.write(self.trial.folder / "result.json")
        self.checkpoint.discard()

    def _optimizer(self) -> torch.optim.AdamW:
        """As in BERT, biases and norms do not decay."""
        task = self.task
        assert task.lr is not None
        groups = [
            {
                "params": [w for w in trainable(module).values() if (w.ndim > 1) == decays],
                "factor": peak / task.lr,
                "weight_decay": task.weight_decay * decays,
            }
            for module, peak in ((self.stack.model, task.lr), (self.stack.head, task.head_lr))
            for decays in (True, False)
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _train_epoch(self, before: View) -> None:
        task, history, device = self.task, self.history, self.stack.device
        rng = np.random.default_rng([task.seed, number := len(history.dev)])
        torch.manual_seed(rng.integers(2**62))
        with torch.no_grad(), autocast(device, task.precision):
            batches = task.epoch(number, self.lessons, self.corpus, before, rng)
        model, total = self.stack.for_training(), torch.zeros((), device=device)
        for batch in islice(batches, self.steps - history.steps):
            with autocast(device, task.precision):
                loss = task.loss(model, batch)
            loss.backward()
            if task.clip:
                torch.nn.utils.clip_grad_norm_(self.weights.values(), task.clip)
            for group in self.optimizer.param_groups:
                group["lr"] = group["factor"] * task.lr_at(history.steps, self.steps)
            self.optimizer.step()
            self.optimizer.zero_grad()
            total += loss.detach()
            history.steps += 1
        finite(total)

    def _score(self, model: View) -> None:
        history, metric = self.history, self.task.metrics[0]
        answers = self.task.predict(model, self.corpus, "dev")
        history.dev.append(scores := self.task.score(self.corpus, "dev", answers))
        if history.best is None or scores[metric] > history.dev[history.best][metric]:
            history.best, history.answers = len(history.dev) - 1, answers
            self.best = copy_weights(self.weights)
        steps = f"{history.steps:,}/{self.steps:,}"
        log.info(f"{self.trial.label}: step {steps}, dev {metric} {scores[metric]:.1%}")

    def _store(self, now: float) -> None:
        history = self.history.model_copy(update={"seconds": self.history.seconds + now})
        tensors = {"history": torch.tensor(bytearray(history.model_dump_json().encode())).byte()}
        for name, weight in self.weights.items():
            state = self.optimizer.state[weight] | {"now": weight, "best": self.best[name]}
            tensors |= {f"{name}/{key}": each.detach().cpu() for key, each in state.items()}
        self.checkpoint.write_bytes(safetensors.torch.save(tensors))

    def _restore(self) -> None:
        tensors = safetensors.torch.load(self.checkpoint.read_bytes())
        self.history = History.parse(tensors.pop("history").numpy().tobytes(), self.checkpoint)
        load_weights(self.weights, {name: tensors.pop(f"{name}/now") for name in self.weights})
        self.best = {name: tensors.pop(f"{name}/best") for name in self.weights}
        for key, tensor in tensors.items():
            name, _, part = key.rpartition("/")
            self.optimizer.state[self.weights[name]][part] = tensor.to(self.stack.device, copy=True)
        log.info(f"{self.trial.label} resumes from step {self.history.steps:,}.")
