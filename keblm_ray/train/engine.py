"""DeepSpeed, behind one method for a step and two for its state."""

from collections.abc import Callable, Sequence
from functools import partial

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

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
        self.adam.register_step_pre_hook(lambda *_: self._clip(settings.clip))
        self.adam.register_step_pre_hook(lambda *_: self._descend())
        self._is_sgd = False
        # On a CPU, DeepSpeed 0.20 otherwise spends 30 s compiling a shared-memory all-reduce, and
        # fails where there is no C++ compiler.
        deepspeed.ops.__compatible_ops__ = {}
        self.deepspeed, *_ = deepspeed.initialize(
            model=_Trainable(weights),
            optimizer=self.adam,
            config={
                "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own logs use it.
                "gradient_accumulation_steps": self.accumulation,
                # DeepSpeed's clipping, its check of the gradient and its timer each make the host
                # wait for the GPU at every step. `_clip` does the first two without waiting.
                "gradient_clipping": 0,
                "timers": {"throughput": {"enabled": False}},
                "zero_optimization": {
                    "stage": self.zero,
                    "compute_grad_norm": self.zero == 0,  # ZeRO 0 has none, and refuses False.
                    # The default allocates 2 GB, however few weights train.
                    "reduce_bucket_size": min(sum(map(torch.numel, weights)), 50_000_000),
                },
            },
        )

    def step(self, parts: Sequence[Part], lr: float) -> Tensor:
        """One update. Returns this worker's share of the step's loss: the shares add up to it.

        The loss is NaN if the gradient was not finite. Nothing here makes the host wait for a GPU.
        """
        for group in self.adam.param_groups:
            group["lr"] = lr
        self._is_sgd = not self.learner.stage.objective.adam_steps(parts[0].step + 1)
        losses = [self._pass(partial(self._weighted_loss, part)) for part in parts]
        if self._is_sgd:
            self._count_updates(0)
        loss = torch.stack(losses).sum() / (self.workers * self.accumulation)
        return loss.where(self._gradient_norm.isfinite(), torch.nan)

    def _clip(self, limit: float) -> None:
        """Runs just before Adam, when ZeRO has given each worker its slice of the gradient."""
        [group] = self.adam.param_groups
        norm = get_total_norm([each.grad for each in group["params"] if each.grad is not None])
        if self.zero and self.workers > 1:
            dist.all_reduce(norm.square_())
            norm.sqrt_()
        if limit:
            clip_grads_with_norm_(group["params"], limit, norm)
        self._gradient_norm = norm

    @torch.no_grad()
    def _descend(self) -> None:
        """On a step of SGD, use up the gradient. Adam then only decays the weights, and stays new.

        So one optimizer, and one kind of checkpoint, serve both sides of the switch.
        """
        if self._is_sgd:
            [group] = self.adam.param_groups
            for weight in (each for each in group["params"] if each.grad is not None):
                weight.sub_(weight.grad, alpha=group["lr"])
                weight.grad.zero_()

    def _count_updates(self, steps: int) -> None:
        """What Adam corrects its bias by, after that many steps of the stage."""
        for state in self.adam.state.values():
            state["step"].fill_(self.learner.stage.objective.adam_steps(steps))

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

        self._count_updates(steps)
        for name, weight in self.weights.items():
            for moment in MOMENTS:
                value = moments[f"{moment}/{name}"].to(weight.device)
                if self.zero:
                    safe_set_full_optimizer_state(weight, value, moment)
                else:
                    self.adam.state[weight][moment].copy_(value)
