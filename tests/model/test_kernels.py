"""Training needs no compiler on a GPU, where torch 2.13 would send outer products to Triton."""

import pytest
import torch

from keblm_ray.model.device import choose_device
from keblm_ray.train.learners import make_learner
from tests.project import CPU, on_the_librarys_path, whole_batches

outer_products = pytest.importorskip("torch._native.ops.bmm_outer_product.triton_impl")


@pytest.fixture
def triton_without_a_compiler():
    """Gives the CPU torch's own rule for a GPU, with a kernel that fails as Triton's would."""
    from torch._native import registry

    def fail(a, b):
        raise RuntimeError("Failed to find C compiler.")

    rule, triton = outer_products._is_outer_product, torch.backends.python_native.triton
    triton.disable()
    registry.register_op_override("triton", "aten", "bmm", "CPU", rule, fail)
    triton.enable()
    yield
    triton.disable()


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.usefixtures("triton_without_a_compiler")
def test_a_fusion_trains_without_a_compiler_once_a_gpu_is_chosen(shared_project, monkeypatch):
    def train(stage):
        [part] = whole_batches(stage, 0, 1)
        make_learner(stage, CPU).loss(part).backward()

    ours = shared_project().stage("consolidate")
    train(ours)
    with pytest.raises(RuntimeError, match="C compiler"):
        train(on_the_librarys_path(ours))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    choose_device("cuda")
    train(on_the_librarys_path(ours))
