"""One encoder's answers to some tasks. They are stored, so that no dictionary is embedded twice."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from pydantic import Field

from keblm_ray.errors import StageError
from keblm_ray.model.backbone import Pooling
from keblm_ray.model.device import choose_device
from keblm_ray.model.encoder import Encoder, NotFiniteError
from keblm_ray.model.saved import SavedModel, plain_model
from keblm_ray.store import Location, Record, fingerprint
from keblm_ray.tasks.labelled import Answer
from keblm_ray.tasks.untuned import UntunedTask

log = logging.getLogger(__name__)


class Answers(Record):
    answers: list[Answer] = Field([])


@dataclass(frozen=True)
class Contender:
    label: str
    saved: SavedModel | None
    """None for TF-IDF."""
    pooling: Pooling
    folder: Location
    """Shared by all contenders."""
    adapter: str | None = None
    """The only one that it uses, with no fusion."""

    def backbone(self) -> Self:
        """With the pooling that it states, or else with this model's, which is the fairer test."""
        from keblm_ray.model.pooling import stated_pooling

        assert self.saved is not None
        backbone = self.saved.backbone
        pooling = stated_pooling(backbone.name, backbone.revision) or self.pooling
        saved = plain_model(backbone.public_name, backbone)
        return replace(self, label="the backbone", saved=saved, pooling=pooling)

    def alone(self, adapter: str) -> Self:
        assert self.saved is not None
        saved = replace(self.saved, adapters=(adapter,), has_trained_fusion=False)
        return replace(self, label=f"{adapter} alone", saved=saved, adapter=adapter)

    def unanswered(self, tasks: Sequence[UntunedTask]) -> list[UntunedTask]:
        return [task for task in tasks if not Answers.find_whole(self._file(task))]

    def answer(self, tasks: Sequence[UntunedTask], device: str | None = None) -> None:
        """With one encoder, which keeps its vectors: several tasks may share a dictionary."""
        log.info(f"Scoring {self.label} on {', '.join(x.name for x in self.unanswered(tasks))}.")
        encoder = self._encoder(device)
        for task in self.unanswered(tasks):
            try:
                with torch.no_grad():
                    answers = task.answers(encoder, self.pooling)
            except NotFiniteError as error:
                raise StageError(f"{self.label}, on {task.name}: {error}.") from None
            Answers(answers=answers).write(self._file(task))

    def answers(self, task: UntunedTask) -> list[Answer]:
        return Answers.read(self._file(task)).answers

    def _encoder(self, device: str | None) -> Encoder | None:
        if not self.saved:
            return None
        from keblm_ray.model.assembly import assemble_saved

        fused = assemble_saved(self.saved, torch.nn.Identity(), choose_device(device))
        fused.route = self.adapter or fused.route
        return fused.eval().encoder()

    @cached_property
    def _fingerprint(self) -> str:
        if not self.saved:
            return "tfidf"
        return fingerprint(self.saved.fingerprint, self.adapter, self.pooling)

    def _file(self, task: UntunedTask) -> Location:
        return self.folder / self._fingerprint / f"{task.fingerprint}.json"
