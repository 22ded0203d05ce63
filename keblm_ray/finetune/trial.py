"""One fine-tuning: one model, one point of the grid, one seed. It needs no Ray."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from keblm_ray.errors import DamageError
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import autocast, choose_device
from keblm_ray.model.encoder import Encoder, NotFiniteError, finite
from keblm_ray.model.parameters import copy_weights, load_trained, load_weights, trainable
from keblm_ray.model.saved import SavedModel
from keblm_ray.store import Location, Record
from keblm_ray.store.checksums import is_cut_short
from keblm_ray.tasks.base import Task
from keblm_ray.tasks.labelled import Answer, Corpus
from keblm_ray.train.checkpoint import Checkpoint
from keblm_ray.train.loss_scale import LossScale

if TYPE_CHECKING:
    from keblm_ray.model.fused import FusedModel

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
    checksum: str | None = None
    """Of the best epoch's weights, once they are stored."""


@dataclass(frozen=True)
class Trial:
    label: str
    task: Task
    saved: SavedModel
    folder: Location
    """Named by a fingerprint of the model, the settings, and the train and dev splits."""

    @property
    def is_done(self) -> bool:
        return (self.folder / "result.json").exists()

    def history(self) -> History:
        if history := History.find_whole(self.folder / "result.json"):
            return history
        raise DamageError(self.folder / "result.json", "Delete it to train that trial again.")

    def best_file(self) -> Location:
        """Checked."""
        file, checksum = self.folder / "best.safetensors", self.history().checksum
        if not file.exists() or (file.digest() != checksum if checksum else is_cut_short(file)):
            raise DamageError(file, f"Put it back, or delete {self.folder} to train it again.")
        return file

    def final_file(self, fingerprint: str) -> Location:
        return self.folder / f"test-{fingerprint}.json"

    def train(self, corpus: Corpus) -> None:
        """Goes on from the checkpoint, if there is one. The test split is never read."""
        Tuner(self, corpus).run()

    def test(self, corpus: Corpus, fingerprint: str) -> None:
        with inference(self.trained(corpus), self.task) as encoder:
            self.task.final_answers(encoder, corpus).write(self.final_file(fingerprint))

    def untrained(self, corpus: Corpus) -> "FusedModel":
        from keblm_ray.model.fused import FUSION_WEIGHTS

        fused = with_new_head(self.task, self.saved, corpus)
        fused.unfreeze(FUSION_WEIGHTS if self.task.tune == "fusion" else "")
        return fused

    def trained(self, corpus: Corpus) -> "FusedModel":
        fused = self.untrained(corpus)
        if self.history().steps:
            load_trained(fused, self.best_file())
        return fused


def with_new_head(task: Task, saved: SavedModel, corpus: Corpus) -> "FusedModel":
    """One seed gives every model of one width the same head."""
    from keblm_ray.model.assembly import assemble_saved

    torch.manual_seed(task.seed)
    head = task.head(saved.backbone.shape.width, corpus.labels)
    return assemble_saved(saved, head, choose_device())


@contextmanager
def inference(fused: "FusedModel", task: Task) -> Iterator[Encoder]:
    with torch.no_grad(), autocast(fused.device, task.answer_precision):
        yield fused.eval().encoder()


class Tuner:
    """The loop. All that is random in an epoch follows from the seed and the epoch's number."""

    def __init__(self, trial: Trial, corpus: Corpus) -> None:
        self.trial, self.task, self.corpus = trial, trial.task, corpus
        self.fused = trial.untrained(corpus)
        self.fused.set_dropout(self.task.dropout)
        self.weights, self.optimizer = trainable(self.fused), self._optimizer()
        self.scale = LossScale(self.fused.device, self.task.precision)
        self.examples = self.task.training_examples(corpus, trial.saved.backbone.tokenizer)
        per_epoch = math.ceil(len(self.examples) / self.task.batch_size)
        planned = self.task.steps or math.ceil(self.task.epochs * per_epoch)
        self.steps = planned if self.weights else 0
        self.history, self.best = History(), dict[str, Tensor]()
        self.checkpoint_file = trial.folder / "checkpoint.safetensors"

    def run(self) -> None:
        if checkpoint := Checkpoint.find(self.checkpoint_file, History):
            self._restore(checkpoint)
        self._started = stored_at = time.monotonic()
        try:
            with inference(self.fused, self.task) as encoder:
                if not self.steps:
                    self._score(encoder)
            while self.history.steps < self.steps:
                self._train_epoch(encoder)
                with inference(self.fused, self.task) as encoder:
                    self._score(encoder)
                is_due = time.monotonic() - stored_at >= 60 * self.task.checkpoint_minutes
                if is_due and self.history.steps < self.steps:
                    stored_at = time.monotonic()
                    self._store()
        except NotFiniteError:
            self.history.diverged = True
        self.history.seconds = self._seconds()
        if self.steps and self.best:
            weights = safetensors.torch.save(self.best)
            (self.trial.folder / "best.safetensors").write_bytes(weights)
            self.history.checksum = sha256(weights).hexdigest()
        for name in self.trial.folder.files():
            if name.startswith("test-"):  # They are those of an earlier training's weights.
                (self.trial.folder / name).delete()
        self.history.write(self.trial.folder / "result.json")
        self.checkpoint_file.discard()

    def _optimizer(self) -> torch.optim.AdamW:
        """As in BERT, biases and norms do not decay."""
        task = self.task
        assert task.lr is not None
        groups = [
            {
                "params": [w for w in trainable(module).values() if (w.ndim > 1) == decays],
                "factor": peak / task.lr,
                "weight_decay": task.weight_decay if decays else 0,
            }
            for module, peak in ((self.fused.model, task.lr), (self.fused.head, task.head_lr))
            for decays in (True, False)
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _train_epoch(self, before: Encoder) -> None:
        task, history, device = self.task, self.history, self.fused.device
        number = len(history.dev)
        rng = np.random.default_rng([task.seed, number])
        torch.manual_seed(rng.integers(2**62))
        with torch.no_grad(), autocast(device, task.answer_precision):
            batches = task.epoch(number, self.examples, self.corpus, before, rng)
        encoder, total = self.fused.train().encoder(), torch.zeros((), device=device)
        for batch in islice(batches, self.steps - history.steps):
            total += self._step(encoder, batch)
        finite(total)

    def _step(self, encoder: Encoder, batch: Batch) -> Tensor:
        with autocast(self.fused.device, self.task.precision):
            loss = self.task.loss(encoder, batch)
        self.scale.scaled(loss).backward()
        self.scale.prepare(self.optimizer, self.task.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = group["factor"] * self.task.lr_at(self.history.steps, self.steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.history.steps += 1
        return loss.detach()

    def _score(self, encoder: Encoder) -> None:
        history, metric = self.history, self.task.metrics[0]
        answers = self.task.predict(encoder, self.corpus, "dev")
        scores = self.task.score(self.corpus, "dev", answers)
        history.dev.append(scores)
        if history.best is None or scores[metric] > history.dev[history.best][metric]:
            history.best, history.answers = len(history.dev) - 1, answers
            self.best = copy_weights(self.weights)
        steps = f"{history.steps:,}/{self.steps:,}"
        log.info(f"{self.trial.label}: step {steps}, dev {metric} {scores[metric]:.1%}")

    def _store(self) -> None:
        history = self.history.model_copy(update={"seconds": self._seconds(), "answers": []})
        # The answers on a large dev split would not fit in a safetensors header.
        answers = bytearray(json.dumps(self.history.answers).encode())
        tensors = {"answers": torch.frombuffer(answers, dtype=torch.uint8), **self.weights}
        for name, weight in self.weights.items():
            state = self.optimizer.state[weight] | {"best": self.best[name]}
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in state.items()}
        Checkpoint(history, tensors | self.scale.stored()).write(self.checkpoint_file)

    def _restore(self, checkpoint: Checkpoint[History]) -> None:
        self.history, tensors = checkpoint.progress, checkpoint.tensors
        if "answers" in tensors:
            self.history.answers = json.loads(tensors["answers"].numpy().tobytes())
        load_weights(self.weights, tensors)
        self.scale.restore(tensors)
        self.best = {name: tensors[f"best/{name}"] for name in self.weights}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            if name and kind != "best":
                weight = self.weights[name]
                self.optimizer.state[weight][kind] = tensor.to(weight.device, copy=True)
        log.info(f"{self.trial.label} resumes from step {self.history.steps:,}.")

    def _seconds(self) -> float:
        return self.history.seconds + time.monotonic() - self._started
