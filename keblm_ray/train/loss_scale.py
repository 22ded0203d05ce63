# transitional: only train/probe.py still uses this file.

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from keblm_ray.config.training import Precision
from keblm_ray.model.device import half_type

FIRST_SCALE, STEPS_UNTIL_DOUBLED = 2.0**14, 1000
KEY = "loss_scale"
"""Its name in a checkpoint."""


class LossScale:
    """For a fused optimizer. In any other precision than fp16, it only clips."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.is_used = half_type(device, precision) == torch.float16
        self._state = torch.tensor([FIRST_SCALE, 0, 0]).to(device)
        self._scale, self._steps_at_scale, self.skipped_steps = self._state

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self._scale if self.is_used else loss

    def prepare(
        self, optimizer: torch.optim.Optimizer, clip: float, norm: Tensor | None = None
    ) -> Tensor:
        """Makes the gradient ready for the optimizer's step. Returns whether training is sound.

        `norm` is that of the whole gradient, if this optimizer has only a part of it.
        """
        weights = _with_gradients(optimizer)
        norm = gradient_norm(optimizer) if norm is None else norm
        is_finite = is_sound = norm.isfinite()
        if self.is_used:
            torch._foreach_div_([weight.grad for weight in weights], self._scale)
            norm, is_sound = norm / self._scale, is_finite | (self._scale > 1)
            optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self._adapt(is_finite)
        if clip:
            clip_grads_with_norm_(weights, clip, norm)
        return is_sound

    def stored(self) -> dict[str, Tensor]:
        return {KEY: self._state} if self.is_used else {}

    def restore(self, stored: dict[str, Tensor]) -> None:
        self._state.copy_(stored.get(KEY, torch.tensor([FIRST_SCALE, 0, 0])))

    def _adapt(self, is_finite: Tensor) -> None:
        steps = (self._steps_at_scale + 1) * is_finite
        doubles = steps >= STEPS_UNTIL_DOUBLED
        self._scale.mul_(torch.where(is_finite, 1.0 + doubles, 0.5))
        self._steps_at_scale.copy_(steps * ~doubles)
        self.skipped_steps.add_(~is_finite)


def gradient_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    return get_total_norm([weight.grad for weight in _with_gradients(optimizer)])


def _with_gradients(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
