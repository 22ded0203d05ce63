"""Multiplies rows by a layer's matrix, exactly or in 8 bits.

The 8-bit product rounds each row of the input, and each output's weights, to integers with a scale
of their own. So no scale depends on the other texts of the batch. Its kernels take
plain integer tensors, as torchao's do, and not the quantized tensors that torch has deprecated.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keblm_ray.model.device import autocast_to, autocast_type, for_products

Product = Callable[[Tensor], Tensor]
"""It takes rows [T, inputs] to [T, outputs]."""

FEWEST_FOR_ONEDNN = 2**23
"""A product of fewer multiply-adds is over before oneDNN has made a kernel for its shape."""
LARGEST_INPUT = 127
LARGEST_WEIGHT = {"cpu": 63, "cuda": 127}
"""A CPU without VNNI adds pairs of products in 16 bits, which eight-bit weights would overflow."""
NARROWEST_FOR_INT8 = 256
"""A narrower backbone spends too little of its time in products."""
FEWEST_GPU_ROWS = 17
"""torch multiplies no fewer rows of integers on a GPU."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Does what `F.linear` does, by the faster of torch's two float32 libraries."""
    if torch.compiler.is_compiling() or not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _OneDnnLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    """Shares the parameters of another linear layer, without the wrapper that `adapters` adds."""

    def __init__(self, source: Any) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = source.weight.shape
        self.weight, self.bias = source.weight, source.bias

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Holds the weight [outputs, inputs] and the bias of an exact product."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def outputs(self, part: slice) -> "Matrix":
        return Matrix(self.weight[part], None if self.bias is None else self.bias[part])


class Int8Matrix:
    """Multiplies by a frozen matrix in 8 bits, in the forward and in the backward pass.

    A few channels of a transformer's inputs are huge, and would leave the others no bits. So, as in
    SmoothQuant (Xiao et al. 2023), the square root of each channel's range over its weights' range
    is moved into the weights. `ranges` has the size of each input channel on typical text.
    Only with `trains` is there a backward pass.
    """

    def __init__(self, exact: Matrix, ranges: Tensor | None = None, trains: bool = False) -> None:
        self.exact, self.smoothing, weight = exact, None, exact.weight.detach().float()
        if ranges is not None:
            ratios = _largest(weight, dim=0) / ranges.clamp(min=ranges.mean() / 100 + 1e-12)
            self.smoothing = ratios.sqrt()
            weight = weight / self.smoothing
        scales = _largest(weight, dim=1) / LARGEST_WEIGHT[weight.device.type]
        integers = (weight / scales).round_().to(torch.int8).contiguous()
        self.kernel = (_CpuKernel if weight.is_cpu else _GpuKernel)(integers, scales.flatten())
        # The backward pass needs scales for the inputs instead. A compiled one could not add them.
        self.transposed = Int8Matrix(Matrix(exact.weight.T, None)) if trains else None

    def __call__(self, x: Tensor) -> Tensor:
        return _Int8Linear.apply(x, self) if x.requires_grad else self.product(x)

    def product(self, x: Tensor) -> Tensor:
        smoothed = x if self.smoothing is None else x * self.smoothing
        scales = _largest(smoothed, dim=1) / LARGEST_INPUT
        rounded = torch.div(smoothed, scales, out=None if smoothed is x else smoothed).round_()
        y, bias = self.kernel(rounded.to(torch.int8)), self.exact.bias
        y = y.mul_(scales) if bias is None else torch.addcmul(bias.detach(), y, scales, out=y)
        return for_products(y)


@cache
def int8_pays(
    device: torch.device, dtype: torch.dtype | None, width: int, is_timed: bool = True
) -> bool:
    """Returns whether 8-bit products of that width are right here, and faster than exact ones.

    `dtype` is the type of the exact products, or None for float32. Unless `is_timed`, they need
    only be right.
    """
    if device.type not in LARGEST_WEIGHT or width < NARROWEST_FOR_INT8 or width % 8:
        return False
    rows = 128 if device.type == "cpu" else 8192
    # Inputs and weights that are all at their largest show whether the kernel's sums saturate.
    x = torch.ones(rows, width, device=device)
    exact = Matrix(torch.ones(3 * width, width, device=device, dtype=dtype), None)
    with torch.no_grad(), autocast_to(device, dtype):
        try:
            rounded = Int8Matrix(exact)
            is_right = bool(((rounded(x).float() - width).abs() < width / 100).all())
        except (AttributeError, RuntimeError):  # This build of torch, or this card, has no kernel.
            return False
        return is_right and (not is_timed or is_faster(partial(rounded, x), partial(exact, x)))


def centred_cosine(exact: Tensor, rounded: Tensor) -> Tensor:
    """Returns the mean cosine between the rows of two [rows, d] outputs, after centring them.

    What all rows have in common is most of a plain encoder's output, and would hide any damage.
    """
    common = exact.mean(0)
    return torch.cosine_similarity(exact - common, rounded - common).mean()


class _CpuKernel:
    """Runs oneDNN's product, which is quick only on unsigned inputs.

    `torch._int_mm` would need no packed weights, but is a plain loop on a CPU without VNNI.
    """

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        zero_points = torch.zeros(len(scales), dtype=torch.int64)
        self.weight = torch.ops.onednn.qlinear_prepack(weight, None), scales, zero_points

    def __call__(self, x: Tensor) -> Tensor:
        unsigned = x.view(torch.uint8).bitwise_xor_(128)  # This adds 128, which is its zero point.
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, *self.weight, None, 1.0, 0, torch.float32, "none", [], ""
        )


class _GpuKernel:
    """Runs cuBLAS's product, on the integer tensor cores that every card since Turing has."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self.weight, self.scales = weight, scales

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) < FEWEST_GPU_ROWS:
            return self(F.pad(x, (0, 0, 0, FEWEST_GPU_ROWS - len(x))))[: len(x)]
        return torch._int_mm(x.contiguous(), self.weight.T) * self.scales


class _Int8Linear(torch.autograd.Function):
    """Passes the gradient straight through the rounding."""

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Int8Matrix) -> Tensor:
        context.transposed = matrix.transposed
        return matrix.product(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.transposed.product(gradients[0]), None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), [gradient] = context.saved_tensors, gradients
        for_x, for_weight, for_bias = context.needs_input_grad
        return (
            _onednn_linear(gradient, weight.T) if for_x else None,
            _weight_gradient(gradient, x) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """Returns gradientᵀ·x. The kernel copies its first argument, so that is the narrower one."""
    if gradient.shape[1] <= x.shape[1]:
        return _onednn_linear(gradient.T, x.T)
    return _onednn_linear(x.T, gradient.T).T


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_plain = x.is_cpu and x.ndim == 2 and x.dtype == weight.dtype == torch.float32
    is_large = len(x) * weight.numel() >= FEWEST_FOR_ONEDNN
    return is_plain and is_large and _onednn_is_faster() and not autocast_type(x.device)


@cache
def _onednn_is_faster() -> bool:
    """MKL, which `F.linear` calls, leaves AVX-512 unused on AMD's processors, and is half as fast.

    This is a rule and no timing, because a run must get the same last bits whenever it resumes.
    """
    cpu = torch.cpu.get_capabilities()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in cpu["cpu_name"] and torch.backends.mkldnn.is_available()


def _largest(values: Tensor, dim: int) -> Tensor:
    """Returns the largest magnitude along `dim`, which is never zero. It copies no values."""
    largest = torch.maximum(values.amax(dim, keepdim=True), -values.amin(dim, keepdim=True))
    return largest.float().clamp_(min=1e-30)


def is_faster(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> bool:
    """Compares their best times in turn, so that a busy machine slows both alike."""
    best = [math.inf, math.inf]
    for index, function in list(enumerate((first, second))) * 7:
        started = time.perf_counter()
        function().flatten()[0].item()  # It waits for a GPU.
        best[index] = min(best[index], time.perf_counter() - started)
    return best[0] < best[1]
