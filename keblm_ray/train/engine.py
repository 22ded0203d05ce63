"""DeepSpeed, behind one method for a step and two for its state."""

from collections.abc import Callable, Sequence
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from torch import Tensor, nn

from keblm_ray.model.batch import Part
from keblm_ray.train.learners import Learner

MOMENTS = ("exp_avg", "exp_avg_sq")


class _Trainable(nn.Module):
    """All that DeepSpeed sees. The frozen backbone stays outside, and is never broadcast."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Callable[[], Tensor]) -> Tensor:
        return loss()


class Engine:
    """AdamW on float32 weights, over the current process group. The learner autocasts to bf16."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.weights = learner, learner.weights
        settings = learner.stage.objective
        self.zero, self.workers = settings.zero, dist.get_world_size()
        self.accumulation = settings.accumulation(self.workers)

        weights = list(self.weights.values())
        self.adam = torch.optim.AdamW(weights, weight_decay=settings.weight_decay, fused=True)
        # On a CPU, DeepSpeed 0.20 otherwise spends 30 s compiling a shared-memory all-reduce, and
        # fails where there is no C++ compiler.
        deepspeed.ops.__compatible_ops__ = {}
        self.deepspeed, *_ = deepspeed.initialize(
            model=_Trainable(weights),
            optimizer=self.adam,
            config={
                "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own logs use it.
                "gradient_accumulation_steps": self.accumulation,
                "gradient_clipping": settings.clip,
                "zero_optimization": {
                    "stage": self.zero,
                    # The default allocates 2 GB, however few weights train.
                    "reduce_bucket_size": min(sum(map(torch.numel, weights)), 50_000_000),
                },
            },
        )

    def step(self, parts: Sequence[Part], lr: float) -> Tensor:
        """One update. Returns this worker's share of the step's loss: the shares add up to it."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        losses = [self._pass(partial(self._weighted_loss, part)) for part in parts]
        loss = torch.stack(losses).sum() / (self.workers * self.accumulation)
        # ZeRO skips a step whose gradient is not finite. That must not pass for training.
        return loss if self.deepspeed.was_step_applied() else loss * torch.nan

    def _weighted_loss(self, part: Part) -> Tensor:
        # DeepSpeed takes the plain mean over workers and passes. With unequal numbers of masked
        # tokens that is another gradient than the whole batch's, so each part brings its weight.
        return self.learner.loss(part) * (part.share * self.workers * self.accumulation)

    def _pass(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        loss = self.deepspeed(compute_loss)
        self.deepspeed.backward(loss)
        self.deepspeed.step()  # It updates at every `accumulation`-th call.
        return loss.detach()

    def moments(self) -> dict[str, Tensor]:
        """Adam's state for each whole weight, whatever the ZeRO stage. All workers must call it."""
        return {
            f"{moment}/{name}": safe_get_full_optimizer_state(weight, moment)
            if self.zero
            else self.adam.state[weight][moment]
            for name, weight in self.weights.items()
            for moment in MOMENTS
        }

    def load_moments(self, moments: dict[str, Tensor], steps: int) -> None:
        """Continue after `steps` updates, with any number of workers and any ZeRO stage."""
        # Adam's state exists only after an update, so make one that changes nothing.
        for group in self.adam.param_groups:
            group["lr"] = 0.0
        for _ in range(self.accumulation):
            self._pass(lambda: 0 * torch.stack([w.sum() for w in self.weights.values()]).sum())

        for state in self.adam.state.values():
            state["step"].fill_(steps)
        for name, weight in self.weights.items():
            for moment in MOMENTS:
                value = moments[f"{moment}/{name}"].to(weight.device)
                if self.zero:
                    safe_set_full_optimizer_state(weight, value, moment)
                else:
                    self.adam.state[weight][moment].copy_(value)
