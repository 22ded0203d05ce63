"""Products through oneDNN and in 8 bits, against torch's own in float64."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import keblm_ray
from keblm_ray.errors import InputError
from keblm_ray.model import products
from keblm_ray.model.products import Int8Matrix, Matrix, int8_pays, linear
from keblm_ray.train.learners import make_learner
from tests.project import CONTRASTIVE, CPU, JOINT, everywhere, scramble, whole_batches

needs_onednn = pytest.mark.skipif(
    torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="the kernels are for x86"
)


@pytest.fixture
def always_int8(monkeypatch):
    """The tests' backbones are too narrow to gain by it."""
    monkeypatch.setattr("keblm_ray.model.fused.int8_pays", lambda *arguments, **options: True)


def random_product(seed):
    torch.manual_seed(seed)
    rows, inputs, outputs = np.random.default_rng(seed).integers([1, 24, 24], 90)
    x, weight, gradient = map(torch.randn, [(rows, inputs), (outputs, inputs), (rows, outputs)])
    return x, weight, torch.randn(outputs) if seed % 2 else None, gradient


def row_errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


@needs_onednn
@pytest.mark.parametrize("seed", range(8))
def test_onednn_gives_torchs_outputs_and_gradients(monkeypatch, seed):
    monkeypatch.setattr(products, "FEWEST_FOR_ONEDNN", 0)
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)
    *tensors, gradient = random_product(seed)
    results = []
    for function, dtype in ((linear, torch.float32), (F.linear, torch.float64)):
        given = [t.to(dtype).requires_grad_() for t in tensors if t is not None]
        output = function(*given)
        assert ("OneDnn" in output.grad_fn.name()) == (function is linear)
        results.append([output, *torch.autograd.grad(output, given, gradient.to(dtype))])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-4, rtol=0)


@needs_onednn
@pytest.mark.parametrize("kernel", [products._CpuKernel, products._GpuKernel])
@pytest.mark.parametrize("seed", range(8))
def test_each_row_is_near_the_exact_one_whatever_its_size_and_its_batch(monkeypatch, seed, kernel):
    monkeypatch.setattr(products, "_CpuKernel", kernel)
    x, weight, bias, gradient = random_product(seed)
    sizes = 10 ** torch.linspace(-12, 6, len(x))[:, None]
    x, gradient = (x * sizes).requires_grad_(), gradient * sizes.flip(0)
    matrix = Int8Matrix(Matrix(weight, bias), torch.ones(x.shape[1]), trains=True)
    before = x.detach().clone()
    output = matrix(x)
    output.backward(given := gradient.clone())
    assert row_errors(output, F.linear(x, weight, bias)).max() < 0.03
    assert row_errors(x.grad, gradient @ weight).max() < 0.03
    assert torch.equal(matrix(before[-1:]), output[-1:])
    assert torch.equal(x, before)
    assert torch.equal(given, gradient)


@needs_onednn
def test_a_huge_channel_leaves_the_others_their_bits():
    x, weight, _, _ = random_product(2)
    x[:, 3] *= 200
    weight[:, 3] /= 200
    plain, smoothed = (Int8Matrix(Matrix(weight, None), r) for r in (None, x.abs().amax(0)))
    assert row_errors(plain(x), x @ weight.T).mean() > 0.2
    assert row_errors(smoothed(x), x @ weight.T).mean() < 0.03


@needs_onednn
def test_zeros_stay_zeros_and_a_divergence_still_shows():
    x, weight, _, _ = random_product(2)
    x[0], x[1, 0], x[2, 0], weight[0], weight[:, 1] = 0, torch.nan, torch.inf, 0, 0
    output = Int8Matrix(Matrix(weight, None), torch.zeros(x.shape[1]))(x)
    assert not output[0].any()
    assert output.isfinite().all(1).tolist() == [True, False, False, *[True] * (len(x) - 3)]
    assert row_errors(output[3:], x[3:] @ weight.T).max() < 0.03


@needs_onednn
def test_a_cpu_without_vnni_does_not_saturate_and_one_that_would_stays_exact():
    code = """
import torch
from keblm_ray.model import products
products.is_faster = lambda *_: True
for largest in (products.LARGEST_WEIGHT["cpu"], 127):
    products.LARGEST_WEIGHT["cpu"] = largest
    print(products.int8_pays.__wrapped__(torch.device("cpu"), None, 256))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["True", "False"]


@needs_onednn
def test_a_slow_or_missing_kernel_and_a_narrow_backbone_stay_exact(monkeypatch):
    pays, call = int8_pays.__wrapped__, products._CpuKernel.__call__
    assert not pays(CPU, None, 128)

    def slow(self, x):
        for _ in range(60):
            call(self, x.clone())
        return call(self, x)

    monkeypatch.setattr(products._CpuKernel, "__call__", slow)
    assert not pays(CPU, None, 256)
    monkeypatch.setattr(products._CpuKernel, "__call__", lambda *_: torch.ops.onednn.absent())
    assert not pays(CPU, None, 256)


@needs_onednn
@pytest.mark.usefixtures("always_int8")
@pytest.mark.parametrize(
    ("model_type", "name", "setting"),
    [
        ("bert", "synonyms", "precision=bf16"),
        ("bert", "consolidate", "activation_checkpointing=true"),
        ("albert", "descriptions", "precision=fp32"),
        ("modernbert", "relations", "precision=fp32"),
    ],
)
def test_training_follows_the_exact_gradient_and_scoring_is_exact(
    shared_project, model_type, name, setting
):
    gradients, scored = [], []
    for int8 in ("false", "true"):
        overrides = *everywhere("dropout=0"), *everywhere(setting), *everywhere(f"int8={int8}")
        stage = shared_project(model_type).stage(name, *overrides)
        learner, [part] = scramble(make_learner(stage, CPU)), whole_batches(stage, 0, 1)
        found = torch.autograd.grad(learner.loss(part), list(learner.weights.values()))
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
        with learner._scoring():
            scored.append(learner.fused(part.batch))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98
    assert not torch.equal(*gradients)
    assert torch.equal(*scored)


@needs_onednn
@pytest.mark.usefixtures("always_int8")
@pytest.mark.parametrize(
    ("overrides", "cosine", "rounds"),
    [
        (CONTRASTIVE, 0.998, True),
        (CONTRASTIVE, 0.99, False),
        ((*CONTRASTIVE, "adapters.relations.int8=true"), 0.99, True),
        ((*CONTRASTIVE, "adapters.relations.int8=true"), 0.8, False),
        ((*CONTRASTIVE, "adapters.relations.compile=true"), 0.998, False),
        ((), 0.998, False),
    ],
)
def test_by_default_only_a_faithful_backbone_of_a_contrastive_stage_is_rounded(
    shared_project, monkeypatch, overrides, cosine, rounds
):
    monkeypatch.setattr("keblm_ray.model.fused.centred_cosine", lambda *outputs: cosine)
    learner = make_learner(shared_project().stage("relations", *overrides), CPU)
    assert bool(learner.fused.training_products) == rounds


def test_joint_pretraining_has_nothing_to_round(shared_project):
    with pytest.raises(InputError, match="int8 is for a frozen backbone"):
        shared_project().plan(JOINT, "joint.int8=true")


@needs_onednn
@pytest.mark.usefixtures("always_int8")
def test_inference_is_exact_unless_asked_and_keeps_its_vectors_apart(project):
    backbone, texts = project.folder / "backbone", ["big kidney", "a small left eye"]
    (names := project.folder / "d.csv").write_text("concept_id,name\n1,big heart\n2,sore eye\n")
    rough, exact = keblm_ray.load(backbone, precision="int8"), keblm_ray.load(backbone)
    vectors = [torch.from_numpy(model.embed(texts)) for model in (rough, exact)]
    assert 1e-4 < row_errors(*vectors).min() < row_errors(*vectors).max() < 0.03

    rough.link(texts, names)
    [[best, _]] = exact.link(texts[:1], names)
    pair = torch.from_numpy(exact.embed([texts[0], best.name]))
    assert best.score == pytest.approx(torch.cosine_similarity(*pair, dim=0).item(), abs=1e-6)
