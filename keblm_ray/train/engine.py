"""Makes a training step, with its precision, loss scale, clipping and optimizer state.

`TrainStep` runs it in one process, as fine-tuning does. `Engine` runs the same step on a stage's
workers through DeepSpeed, which nothing else imports. Neither makes the host wait for a GPU.
"""

import gc
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from keblm_ray.config.training import Precision
from keblm_ray.model.batch import MicroBatch
from keblm_ray.model.device import autocast, half_type
from keblm_ray.objectives.base import Update

if TYPE_CHECKING:
    from keblm_ray.train.learners import Learner

LossFunction = Callable[[], Tensor]
OPTIMIZERS: dict[str, Any] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
MOMENTS = ("exp_avg", "exp_avg_sq")
INITIAL_SCALE, GROWTH_INTERVAL = 2.0**14, 1000
BUCKETS_BETWEEN_NODES = 4
COPIES_OF_THE_WEIGHTS = 5
"""Training adds this many: the gradients, Adam's two moments, and DeepSpeed's buffers."""


class LossScale:
    """Multiplies the loss, so that small gradients do not round to zero in fp16.

    `torch.amp.GradScaler` looks for an overflow only in its own process, and under ZeRO that holds
    one slice of the gradient. Some workers would then skip a step that the others take.
    """

    def __init__(self, device: torch.device) -> None:
        self.state = torch.tensor([INITIAL_SCALE, 0, 0]).to(device)
        self.factor, self._steps_at_factor, self.skipped_steps = self.state

    def update(self, is_finite: Tensor) -> None:
        """Halves the factor after an overflow, and doubles it after many steps without one."""
        steps = (self._steps_at_factor + 1) * is_finite
        doubles = steps >= GROWTH_INTERVAL
        self.factor.mul_(torch.where(is_finite, 1.0 + doubles, 0.5))
        self._steps_at_factor.copy_(steps * ~doubles)
        self.skipped_steps.add_(~is_finite)


class TrainStep:
    """Updates float32 weights with a fused optimizer. A `clip` of 0 turns clipping off."""

    def __init__(
        self,
        weights: dict[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        precision: Precision,
        clip: float,
    ) -> None:
        self.weights, self.optimizer = weights, optimizer
        self.precision, self.clip = precision, clip
        self.device = next(iter(weights.values())).device
        is_fp16 = half_type(self.device, precision) == torch.float16
        self.scale = LossScale(self.device) if is_fp16 else None

    def run(self, passes: Sequence[LossFunction], lr: float) -> Tensor:
        """Makes one update from the mean of the passes' losses, and returns that mean.

        It is NaN if the gradient was not finite, unless a lower loss scale may still mend that.
        The rate of a parameter group that has an `lr_factor` is multiplied by it.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_factor", 1)
        losses = [self.backward(compute_loss, len(passes)) for compute_loss in passes]
        self.apply_gradients()
        return torch.stack(losses).mean().where(self._is_finite_or_rescalable, torch.nan)

    def backward(self, compute_loss: LossFunction, passes: int = 1) -> Tensor:
        """Adds the gradient of one of a step's passes, and returns its loss."""
        loss = self._forward(compute_loss)
        self._scaled(loss / passes).backward()
        return loss.detach()

    def apply_gradients(self) -> None:
        self._unscale_and_clip()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yields a checkpoint's tensors: the weights, the optimizer's state and the loss scale."""
        if self.scale:
            yield "loss_scale", self.scale.state
        for name, weight in self.weights.items():
            yield name, weight
            for kind, tensor in self._optimizer_state(weight).items():
                yield f"{kind}/{name}", tensor

    def restore_optimizer(self, tensors: Mapping[str, Tensor]) -> None:
        """Loads all of `state` but the weights."""
        if self.scale:
            self.scale.state.copy_(tensors.get("loss_scale", LossScale(self.device).state))
        for name, weight in self.weights.items():
            for kind in ("step", *MOMENTS):
                if (stored := tensors.get(f"{kind}/{name}")) is not None:
                    self._set_optimizer_state(weight, kind, stored.to(self.device, copy=True))

    def _forward(self, compute_loss: LossFunction) -> Tensor:
        with autocast(self.device, self.precision):
            return compute_loss()

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale.factor if self.scale else loss

    def _unscale_and_clip(self) -> None:
        groups = self.optimizer.param_groups
        weights = [w for group in groups for w in group["params"] if w.grad is not None]
        gradients = [weight.grad for weight in weights]
        norm = self._norm(gradients)
        self._is_finite_or_rescalable = is_finite = norm.isfinite()
        if self.scale:
            torch._foreach_div_(gradients, self.scale.factor)
            norm, self._is_finite_or_rescalable = (
                norm / self.scale.factor,
                is_finite | (self.scale.factor > 1),
            )
            # A fused optimizer skips its step if this is set, without asking the host.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            self.scale.update(is_finite)
        if self.clip:
            clip_grads_with_norm_(weights, self.clip, norm)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return get_total_norm(gradients)

    def _optimizer_state(self, weight: Tensor) -> dict[str, Tensor]:
        return self.optimizer.state[weight]

    def _set_optimizer_state(self, weight: Tensor, kind: str, value: Tensor) -> None:
        self.optimizer.state[weight][kind] = value


class Engine(TrainStep):
    """Runs a stage's step over the current process group. All workers must call each method."""

    def __init__(self, learner: "Learner", optimizer: str = "adamw") -> None:
        self.learner, self.settings = learner, learner.stage.objective
        self.workers = dist.get_world_size()
        self.accumulation = self.settings.accumulation(self.workers)
        self._start(optimizer)

    def step(self, part: MicroBatch, update: Update) -> Tensor:
        """Trains on this worker's part of a batch. The workers' results add up to its loss."""
        if update.optimizer != self.optimizer_name:
            self.close()  # Under ZeRO, DeepSpeed cannot change its optimizer.
            self._start(update.optimizer)
        passes = [partial(self._weighted_loss, micro) for micro in part.split(self.accumulation)]
        return self.run(passes, update.lr) / self.workers

    def backward(self, compute_loss: LossFunction, passes: int = 1) -> Tensor:
        loss = self.deepspeed(partial(self._forward, compute_loss))
        self.deepspeed.backward(self._scaled(loss))  # It divides by the passes itself.
        self.deepspeed.step()  # After the last pass, this runs the optimizer, whose hook clips.
        return loss.detach()

    def apply_gradients(self) -> None:
        """Does nothing, since DeepSpeed's `step` has run the optimizer after the last pass."""

    def examples_per_pass(self, part: MicroBatch) -> int:
        """Counts them as `micro_batch_size` does. Where gradients accumulate, a replay step makes
        as many passes as any other step."""
        if self.settings.accumulates:
            return math.ceil(self.settings.batch_size / (self.workers * self.accumulation))
        return min(part.examples, self.settings.micro_batch_size or part.examples)

    def resume(self, tensors: Mapping[str, Tensor], updates: int) -> None:
        """Continues after that many updates, with any number of workers and any ZeRO stage."""
        # Adam's state exists only after an update, so make one that changes nothing.
        weights = self.weights.values()
        self.run([lambda: 0 * torch.stack([w.sum() for w in weights]).sum()] * self.accumulation, 0)
        self.restore_optimizer(tensors)
        for state in filter(None, self.optimizer.state.values()):
            state["step"].copy_(updates - (self.scale.skipped_steps if self.scale else 0))

    def close(self) -> None:
        """Frees the optimizer's state and DeepSpeed's buffers. The weights stay as they are."""
        self.deepspeed.destroy()
        del self.deepspeed, self.optimizer
        if self.device.type == "cuda":
            gc.collect()  # DeepSpeed's objects refer to each other.

    def _start(self, optimizer_name: str) -> None:
        import deepspeed

        settings, weights = self.settings, list(self.learner.weights.values())
        self.optimizer_name = optimizer_name
        optimizer = OPTIMIZERS[optimizer_name](
            weights, weight_decay=settings.weight_decay, fused=True
        )
        super().__init__(self.learner.weights, optimizer, settings.precision, settings.clip)
        # By then ZeRO has given each worker its slice of the gradient.
        optimizer.register_step_pre_hook(lambda *_: self._unscale_and_clip())
        # On a CPU, DeepSpeed 0.20 otherwise spends 30 s compiling a shared-memory all-reduce, and
        # fails where there is no C++ compiler.
        deepspeed.ops.__compatible_ops__ = {}
        # The default bucket takes 2 GB, however few weights train.
        overlaps, bucket = _spans_nodes(), min(sum(map(torch.numel, weights)), 50_000_000)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # Only DeepSpeed's own logs use it.
            "gradient_accumulation_steps": self.accumulation,
            # DeepSpeed's clipping, its check of the gradient and its timer each make the host wait
            # for the GPU at every step. `_unscale_and_clip` does the first two without waiting.
            "gradient_clipping": 0,
            "timers": {"throughput": {"enabled": False}},
            "zero_allow_untested_optimizer": True,  # SGD. The tests compare it with plain torch.
            "zero_optimization": {
                "stage": settings.zero,
                "compute_grad_norm": settings.zero == 0,  # ZeRO 0 has none, and refuses False.
                "parameter_alignment": True,  # Kernels that were compiled before this rely on it.
                # It exchanges the upper layers' gradients during the backward pass, but makes the
                # host wait at its end. Within a node that costs more than the whole exchange. The
                # fusion's gradients all arrive at the end, so consolidation gains nothing.
                "overlap_comm": overlaps,
                "reduce_bucket_size": bucket // BUCKETS_BETWEEN_NODES if overlaps else bucket,
            },
        }
        model = _TrainedWeights(weights)
        self.deepspeed, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def _weighted_loss(self, micro: MicroBatch) -> Tensor:
        # DeepSpeed takes the plain mean over workers and passes. With unequal numbers of masked
        # tokens that is another gradient than the whole batch's, so each brings its own weight.
        return self.learner.loss(micro) * (micro.share * self.workers * self.accumulation)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norm = super()._norm(gradients)
        if self.settings.zero and self.workers > 1:
            dist.all_reduce(norm.square_())
            norm.sqrt_()
        return norm

    def _optimizer_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Gathers Adam's moments for the whole weight, so that other workers can resume."""
        from deepspeed.utils import safe_get_full_optimizer_state

        kinds = MOMENTS if self.optimizer_name == "adamw" else ()
        if self.settings.zero:
            return {kind: safe_get_full_optimizer_state(weight, kind) for kind in kinds}
        return {kind: self.optimizer.state[weight][kind] for kind in kinds}

    def _set_optimizer_state(self, weight: Tensor, kind: str, value: Tensor) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        if self.settings.zero:
            safe_set_full_optimizer_state(weight, value, kind)
        else:
            super()._set_optimizer_state(weight, kind, value)


class _TrainedWeights(nn.Module):
    """Shows DeepSpeed only the weights that train, so the frozen backbone is never broadcast."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, compute_loss: LossFunction) -> Tensor:
        return compute_loss()


def _spans_nodes() -> bool:
    # Ray Train and torchrun both set the variable.
    return int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size())) < dist.get_world_size()
