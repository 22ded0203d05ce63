"""A trial fine-tunes one model at one point of the grid. It is one process, and needs no Ray."""

import json
import logging
import time
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import chain, islice

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from keblm_ray.errors import DamageError
from keblm_ray.model.device import autocast, choose_device
from keblm_ray.model.encoder import Encoder, NotFiniteError, finite
from keblm_ray.model.fused import FUSION_WEIGHTS, FusedModel
from keblm_ray.model.loader import SavedModel
from keblm_ray.model.weights import copy_weights, load_trained, load_weights, trainable
from keblm_ray.runs.migrate import damaged_without_checksums
from keblm_ray.store import Location, Record, check_lease
from keblm_ray.tasks.base import Prediction, TaskData, TrainableTask
from keblm_ray.tasks.evaluator import Evaluator, inference_mode
from keblm_ray.train.checkpoint import Checkpoint
from keblm_ray.train.engine import TrainStep

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30
"""A long epoch says this often how far it is."""
FEWEST_TO_SELECT = 50
"""On a small set, a dev of fewer examples would choose an epoch by chance, so the last is kept."""


class History(Record):
    """Holds what a trial has reached. One that has diverged keeps its best epoch before that."""

    dev: list[dict[str, float]] = Field([])
    """Each epoch adds its scores."""
    best: int | None = None
    """The best epoch has this index in `dev`."""
    answers: list[Prediction] = Field([])
    """These are the best epoch's predictions on dev."""
    steps: int = 0
    seconds: float = 0
    diverged: bool = False
    checksum: str | None = None
    """The best epoch's weights have this SHA-256, once they are stored."""


@dataclass(frozen=True)
class Trial:
    """Joins one model, one point of the grid and one seed to the folder of its results."""

    label: str
    task: TrainableTask
    saved: SavedModel
    folder: Location
    """Its name is a fingerprint of the model, the settings, and the train and dev splits."""

    @property
    def is_done(self) -> bool:
        return (self.folder / "result.json").exists()

    def history(self) -> History:
        if history := History.find_whole(self.folder / "result.json"):
            return history
        raise DamageError(self.folder / "result.json", "Delete it to train that trial again.")

    def best_file(self) -> Location:
        """Returns the file of the best epoch's weights, and raises if it is missing or damaged."""
        file, checksum = self.folder / "best.safetensors", self.history().checksum
        is_cut_short = damaged_without_checksums(self.folder, [file.name])
        if is_cut_short or (checksum and file.digest() != checksum):
            raise DamageError(file, f"Put it back, or delete {self.folder} to train it again.")
        return file

    def final_file(self, fingerprint: str) -> Location:
        """Returns the file of its predictions on the test data that has this fingerprint."""
        return self.folder / f"test-{fingerprint}.json"

    def train(self, data: TaskData) -> None:
        """Goes on from the checkpoint, if there is one. The test split is never read."""
        Tuner(self, data).run()

    def test(self, data: TaskData, fingerprint: str) -> None:
        with inference_mode(self.trained(data), self.task) as encoder:
            self.task.predict_final(encoder, data).write(self.final_file(fingerprint))

    def untrained(self, data: TaskData) -> FusedModel:
        """Adds the task's head to the model. One seed gives all models of a width the same head."""
        torch.manual_seed(self.task.seed)
        head = self.task.first_head(self.saved, data.labels)
        fused = self.saved.load(head, choose_device(), for_training=True)
        fused.unfreeze(FUSION_WEIGHTS if self.task.tune == "fusion" else "")
        return fused

    def trained(self, data: TaskData) -> FusedModel:
        fused = self.untrained(data)
        if self.history().steps:
            load_trained(fused, self.best_file())
        return fused


class Tuner:
    """Runs a trial's epochs. All that is random in one follows from the seed and its number."""

    def __init__(self, trial: Trial, data: TaskData) -> None:
        self.trial, self.task, self.data = trial, trial.task, data
        self.dev, self.fused = Evaluator(self.task, data, "dev"), trial.untrained(data)
        self.fused.set_dropout(self.task.dropout)
        self.weights = trainable(self.fused)
        self.examples = self.task.training_examples(data, trial.saved.backbone.tokenizer)
        self.passes = self.task.passes_per_epoch(len(self.examples))
        self.steps = self.task.total_steps(len(self.examples))
        self.history, self.best = History(), dict[str, Tensor]()
        self.checkpoint_file = trial.folder / "checkpoint.safetensors"
        if self.weights:
            optimizer = self._optimizer()
            self.step = TrainStep(self.weights, optimizer, self.task.precision, self.task.clip)
        else:
            self.steps = 0
        rough = partial(self.fused.encoder, int8=True)
        self.predict_dev = self.task.dev_predictor(data, rough) if self.steps else self.dev.predict

    def run(self) -> None:
        if checkpoint := Checkpoint.find(self.checkpoint_file, History):
            self._resume(checkpoint)
        self._started = saved_at = time.monotonic()
        try:
            with inference_mode(self.fused, self.task) as encoder:
                if not self.steps:
                    self._score(encoder)
            while self.history.steps < self.steps:
                self._train_epoch(encoder)
                with inference_mode(self.fused, self.task) as encoder:
                    self._score(encoder)
                is_due = time.monotonic() - saved_at >= 60 * self.task.checkpoint_minutes
                if is_due and self.history.steps < self.steps:
                    saved_at = time.monotonic()
                    self._checkpoint()
        except NotFiniteError:
            self.history.diverged = True
        self._finish()

    def _optimizer(self) -> torch.optim.AdamW:
        """Gives the head a rate of its own. As in BERT, biases and norms do not decay."""
        task = self.task
        assert task.lr is not None
        groups = [
            {
                "params": [w for w in trainable(module).values() if (w.ndim > 1) == decays],
                "lr_factor": peak / task.lr,
                "weight_decay": task.weight_decay if decays else 0,
            }
            for module, peak in ((self.fused.model, task.lr), (self.fused.head, task.head_lr))
            for decays in (True, False)
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _train_epoch(self, last_scored: Encoder) -> None:
        """`last_scored` may still hold vectors that the task needs to choose hard negatives."""
        task, history, device = self.task, self.history, self.fused.device
        epoch = len(history.dev)
        rng = np.random.default_rng([task.seed, epoch])
        torch.manual_seed(rng.integers(2**62))
        with torch.no_grad(), autocast(device, task.prediction_precision):
            passes = [
                task.epoch(epoch, self.examples, self.data, last_scored, rng)
                for _ in range(self.passes)
            ]
        encoder, total = self.fused.train().encoder(), torch.zeros((), device=device)
        told_at = time.monotonic()
        for batch in islice(chain(*passes), self.steps - history.steps):
            check_lease()
            lr = task.lr_at(history.steps, self.steps)
            total += self.step.run([partial(task.loss, encoder, batch)], lr)
            history.steps += 1
            if time.monotonic() - told_at >= SECONDS_BETWEEN_LINES:
                log.info(f"{self.trial.label}: step {history.steps:,}/{self.steps:,}")
                told_at = time.monotonic()
        finite(total)

    def _score(self, encoder: Encoder) -> None:
        history, metric = self.history, self.task.metrics[0]
        predictions = self.predict_dev(encoder)
        scores = self.dev.score(predictions)
        history.dev.append(scores)
        keeps_last = self.passes > 1 and len(predictions) < FEWEST_TO_SELECT
        if history.best is None or keeps_last or scores[metric] > history.dev[history.best][metric]:
            history.best, history.answers = len(history.dev) - 1, predictions
            self.best = copy_weights(self.weights)
        steps = f"{history.steps:,}/{self.steps:,}"
        log.info(f"{self.trial.label}: step {steps}, dev {metric} {scores[metric]:.1%}")

    def _checkpoint(self) -> None:
        history = self.history.model_copy(update={"seconds": self._seconds(), "answers": []})
        checkpoint = Checkpoint.snapshot(history, self.step.state())
        checkpoint.tensors.update({f"best/{name}": weight for name, weight in self.best.items()})
        # The predictions on a large dev split would not fit in a safetensors header.
        predictions = bytearray(json.dumps(self.history.answers).encode())
        checkpoint.tensors["answers"] = torch.frombuffer(predictions, dtype=torch.uint8)
        checkpoint.write(self.checkpoint_file)

    def _resume(self, checkpoint: Checkpoint[History]) -> None:
        self.history, tensors = checkpoint.progress, checkpoint.tensors
        if "answers" in tensors:
            self.history.answers = json.loads(tensors["answers"].numpy().tobytes())
        load_weights(self.weights, tensors)
        self.step.restore_optimizer(tensors)
        self.best = {name: tensors[f"best/{name}"] for name in self.weights}
        log.info(f"{self.trial.label} resumes from step {self.history.steps:,}.")

    def _finish(self) -> None:
        folder = self.trial.folder
        self.history.seconds = self._seconds()
        if self.steps and self.best:
            weights = safetensors.torch.save(self.best)
            (folder / "best.safetensors").write_bytes(weights)
            self.history.checksum = sha256(weights).hexdigest()
        for name in folder.files():
            if name.startswith("test-"):  # They are those of an earlier training's weights.
                (folder / name).delete()
        self.history.write(folder / "result.json")
        self.checkpoint_file.discard()

    def _seconds(self) -> float:
        return self.history.seconds + time.monotonic() - self._started
