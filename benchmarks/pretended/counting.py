"""Runs each operator on fake tensors if it would run on the GPU, and counts it."""

import traceback
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_int_mm"}
LOOKUPS = ("embedding", "index_select", "nll_loss")
"""They read as much as they write, however large their table is."""
WITHOUT_A_KERNEL = ("empty", "new_empty", "detach", "_unsafe_view")


@dataclass
class Counts:
    peak_bytes: int
    operators: int = 0
    """This many operators launched a kernel or a copy."""
    waits: list[str] = field(default_factory=list)
    """Lists each file and line at which the host would have waited for the GPU."""
    flop: int = 0
    """This counts the operations of matrix products, without those of attention."""
    int8_flop: int = 0
    """So many of those are on 8-bit integers."""
    traffic: int = 0
    """All other operators read and wrote this many bytes."""


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._held: dict[int, int] = {}
        self._bytes_held = 0
        self.counts = Counts(0)

    def start(self) -> Counts:
        """Starts new counts, and returns the object in which they accumulate."""
        self.counts = Counts(peak_bytes=self._bytes_held)
        return self.counts

    def uploaded(self, host: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        shape = torch.empty_like(host, dtype=dtype, device="meta")
        return self._hold(FakeTensor(self._fake, shape, torch.device("cuda", 0)))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            return NotImplemented
        inputs, target = _on_the_gpu((args, kwargs)), getattr(kwargs.get("device"), "type", None)
        if not inputs and target != "cuda":
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            self._wait()
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten._to_copy.default and (target == "cpu" or not inputs):
            return self._copy(args[0], kwargs.get("dtype"), kwargs.get("non_blocking", False))
        with self._fake:
            output = operator(*args, **kwargs)
        outputs = list(map(self._hold, _on_the_gpu(output)))
        name = operator.name().partition("::")[2].partition(".")[0]
        if not operator.is_view and not name.startswith(WITHOUT_A_KERNEL):
            self.counts.operators += 1
            if name in PRODUCTS:
                flop = 2 * output.numel() * inputs[-1].shape[-2]
                self.counts.flop += flop
                self.counts.int8_flop += flop if name == "_int_mm" else 0
            else:
                moved = outputs * 2 if name.startswith(LOOKUPS) else inputs + outputs
                self.counts.traffic += sum(map(_bytes, moved))
        return output

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None, non_blocking: bool) -> Tensor:
        """Copies a tensor to or from the GPU. A copy to the host is filled with zeros."""
        is_download = isinstance(tensor, FakeTensor)
        self.counts.operators += 1
        if is_download or not non_blocking:
            self._wait()
        if is_download:
            return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype)
        return self.uploaded(tensor, dtype)

    def _wait(self) -> None:
        *_, caller = (
            frame
            for frame in traceback.extract_stack()
            if "/torch/" not in frame.filename and frame.filename != __file__
        )
        self.counts.waits.append(f"{caller.filename}:{caller.lineno}")

    def _hold(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._held:
            self._held[storage._cdata] = storage.nbytes()
            self._bytes_held += storage.nbytes()
            self.counts.peak_bytes = max(self.counts.peak_bytes, self._bytes_held)
            weakref.finalize(storage, self._free, storage._cdata)
        return tensor

    def _free(self, key: int) -> None:
        self._bytes_held -= self._held.pop(key)


def _on_the_gpu(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)]


def _bytes(tensor: Tensor) -> int:
    """Returns the bytes that are read of a tensor. Broadcast elements count only once."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
