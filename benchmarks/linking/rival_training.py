"""Trains a model with sentence-transformers for a given time, as a baseline.

`rival_training.py JOB OUT` runs in that library's environment, which lacks keblm_ray.

It takes the trainer's default rate, and the loss and sampler that the manual advises for pairs.
Only the schedule is ours: it is the usual linear one, but over time in place of steps.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

WARMUP = 0.1


class Clock(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds, self.start = seconds, time.monotonic()

    @property
    def share(self) -> float:
        return (time.monotonic() - self.start) / self.seconds

    def rate(self, step: int) -> float:
        return max(0, min(self.share / WARMUP, (1 - self.share) / (1 - WARMUP)))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = self.share >= 1


def main(file: Path, out: Path) -> None:
    job = json.loads(file.read_text())
    model, clock = SentenceTransformer(job["model"], device="cpu"), Clock(job["seconds"])
    model.max_seq_length = job["max_length"]
    settings = SentenceTransformerTrainingArguments(
        output_dir=str(file.parent),
        per_device_train_batch_size=job["batch_size"],
        batch_sampler="no_duplicates",
        num_train_epochs=1000,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        seed=job["seed"],
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
    trainer = SentenceTransformerTrainer(
        model=model,
        args=settings,
        train_dataset=Dataset.from_dict(job["pairs"]),
        loss=MultipleNegativesRankingLoss(model),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate)),
        callbacks=[clock],
    )
    steps = trainer.train().global_step
    model.save(str(out), create_model_card=False)
    print(json.dumps({"seconds": round(job["seconds"]), "pairs": steps * job["batch_size"]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
