"""Ends a stage whose numbers are no longer finite, and says which key to change."""

from collections.abc import Iterable

import torch
from torch import Tensor

from keblm_ray.errors import StageError
from keblm_ray.model.device import half_type
from keblm_ray.runs.recipe import key_of
from keblm_ray.runs.stage import Stage


def divergence(
    problem: str, stage: Stage, device: torch.device, has_trained: bool = True
) -> StageError:
    """Returns the error for a problem. The supervisor does not restart a stage that raises it."""
    key, settings, changes = key_of(stage.name), stage.objective, []
    if half_type(device, settings.precision) == torch.float16:
        changes.append(f"{key}.precision to fp32")
    if has_trained and not settings.clip:
        changes.append(f"{key}.clip to 1")
    if has_trained:
        changes.append(f"{key}.lr well below {settings.lr:g}")
    if not changes:
        advice = "No weight had changed yet, so the backbone may be damaged. Try another."
        return StageError(f"{problem}. {advice}")
    return StageError(f"{problem}. Set {', or '.join(changes)}.")


def require_finite(
    tensors: Iterable[Tensor], step: int, stage: Stage, device: torch.device
) -> None:
    """Guards what is about to be stored. An update can overflow though its gradient was finite."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise divergence(f"its weights are not finite after step {step}", stage, device)
