"""What matters most on a GPU. Each test also runs on the CPU, and none needs Ray."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import Mock, patch

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import keblm_ray
from keblm_ray.linking.index import Index
from keblm_ray.model import layer, products
from keblm_ray.model.attention import (
    EfficientAttention,
    FlashAttention,
    GroupedAttention,
    PackedAttention,
    plan_attention,
)
from keblm_ray.model.batch import Batch
from keblm_ray.model.device import autocast, half_type, is_ampere_or_newer
from keblm_ray.objectives import losses as objective_losses
from keblm_ray.pretrain.publish import publish_model
from keblm_ray.train import auto_batch_size, learners
from keblm_ray.train.learners import make_learner
from keblm_ray.train.profiling import peak_bytes
from tests.project import (
    GPU,
    JOINT,
    LR,
    everywhere,
    on_the_librarys_path,
    scramble,
    update_of,
    whole_batches,
)

STAGES = ["descriptions", "relations", "synonyms", "consolidate", "joint"]
CHECKPOINTING = "activation_checkpointing=true"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def backend(device, monkeypatch):
    torch.compiler.reset()
    # Inductor needs a C++ compiler on a CPU, and takes minutes there.
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    for module in (layer, objective_losses):
        own = cache(partial(torch.compile, fullgraph=True, backend=counter))
        monkeypatch.setattr(module, "compiled", own)
    return counter


def stage_with(project, name, *settings):
    if name == "joint":
        return project.stage(name, JOINT, *(f"joint.{setting}" for setting in settings))
    return project.stage(name, *(each for setting in settings for each in everywhere(setting)))


def learner_on(device, stage):
    return scramble(make_learner(stage, device))


def losses_and_gradients(learner, steps=2):
    torch.manual_seed(0)
    losses = torch.stack([learner.loss(part) for part in whole_batches(learner.stage, 0, steps)])
    gradients = torch.autograd.grad(losses.sum(), list(learner.weights.values()))
    return losses.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("precision", "is_new", "longest", "on_a_gpu", "tolerance"),
    [
        ("bf16", True, 128, FlashAttention, 0.02),
        ("fp16", True, 512, FlashAttention, 0.003),
        ("bf16", True, 40, EfficientAttention, 0.02),
        ("fp32", True, 300, EfficientAttention, 1e-5),
        ("fp16", False, 300, EfficientAttention, 0.003),
        ("bf16", False, 300, GroupedAttention, 0.02),
        ("bf16", True, 20, PackedAttention, 0.02),
        ("fp16", False, 20, PackedAttention, 0.003),
        ("fp32", True, 20, PackedAttention, 1e-5),
    ],
)
def test_attention(device, monkeypatch, precision, is_new, longest, on_a_gpu, tolerance):
    if is_new and device.type == "cuda" and not is_ampere_or_newer(device):
        pytest.skip("This GPU is older than Ampere.")
    monkeypatch.setattr("keblm_ray.model.attention.is_ampere_or_newer", lambda _: is_new)
    rng = np.random.default_rng(0)
    keys = rng.integers(longest - 19, longest + 1, 20)
    queries = rng.integers(1, keys + 1)
    if on_a_gpu is FlashAttention:
        queries = keys - rng.integers(0, 9, 20)
    elif on_a_gpu is PackedAttention:
        queries = keys = Batch.of_all_tokens(np.arange(keys.sum()), keys).in_blocks(64)[0].lengths
    with autocast(device, precision):
        attention = plan_attention(queries, keys, 64, device)
    assert type(attention) is (on_a_gpu if device.type == "cuda" else GroupedAttention)

    torch.manual_seed(0)
    q, kv = (torch.randn(n.sum(), m, 2, 64, device=device) for n, m in ((queries, 1), (keys, 2)))
    inputs, outcomes = (q.requires_grad_(), kv.requires_grad_()), []

    def each_text_alone(query, key, value):
        """The formula itself, which shares no code with either kind of attention."""
        texts = zip(query.split([*queries]), key.split([*keys]), value.split([*keys]), strict=True)
        weights = ((torch.einsum("qhd,khd->hqk", q, k) / 8, v) for q, k, v in texts)
        return torch.cat([torch.einsum("hqk,khd->qhd", s.softmax(-1), v) for s, v in weights])

    own = half_type(device, precision) or torch.float32
    for each, dtype in ((attention, own), (each_text_alone, torch.float64)):
        output = each(*q.to(dtype).unbind(1), *kv.to(dtype).unbind(1)).float()
        outcomes.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    assert max(map(error, *outcomes)) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_modernberts_windows_are_the_librarys(shared_project, device, precision, tolerance):
    project, settings = shared_project("modernbert"), ("consolidate", "dropout=0")
    ours = stage_with(project, *settings, f"precision={precision}")
    exact = on_the_librarys_path(stage_with(project, *settings, "precision=fp32"))
    outcomes = [losses_and_gradients(learner_on(device, stage)) for stage in (ours, exact)]
    assert max(map(error, *outcomes)) < tolerance


@pytest.mark.parametrize("name", ["synonyms", "relations"])
def test_packed_names_give_the_librarys_gradient(shared_project, device, monkeypatch, name):
    monkeypatch.setattr("keblm_ray.model.attention.FEWEST_TEXTS_TO_PACK", 1)
    monkeypatch.setattr("keblm_ray.model.attention.MOST_FILLERS_FOR_A_TEXT", 64)
    ours = stage_with(shared_project(), name, "dropout=0", "precision=fp32")
    stages = ours, on_the_librarys_path(ours)
    with patch.object(Batch, "in_blocks", autospec=True, side_effect=Batch.in_blocks) as packing:
        outcomes = [losses_and_gradients(learner_on(device, stage)) for stage in stages]
    assert packing.called == (device.type == "cuda")
    assert max(map(error, *outcomes)) < 1e-4


@pytest.mark.parametrize("name", STAGES)
def test_bf16_is_as_near_to_the_librarys_fp32_as_the_librarys_bf16(shared_project, device, name):
    fp32, bf16 = (
        stage_with(shared_project(), name, "dropout=0", f"precision={precision}")
        for precision in ("fp32", "bf16")
    )
    stages, errors = (on_the_librarys_path(fp32), on_the_librarys_path(bf16), bf16), []
    # Rounding can tip a hinge or a mined pair, on either path. The least error is rounding's own.
    for seed in range(5):
        exact, library, ours = (
            losses_and_gradients(scramble(make_learner(stage, device), seed)) for stage in stages
        )
        assert 0 < error(ours[0], exact[0]) < 0.02
        errors.append([error(each[1], exact[1]) for each in (ours, library)])
    ours, library = np.transpose(errors)
    assert ours.min() < 2 * library.min()
    assert np.median(ours) < 0.15


@pytest.mark.parametrize("name", ["synonyms", "consolidate"])
def test_weights_held_in_bf16_give_what_autocast_gives(shared_project, device, name):
    stage = stage_with(shared_project(), name, "dropout=0", "precision=bf16")
    held = learner_on(device, stage)
    with patch.object(learners, "half_type", return_value=None):
        cast = learner_on(device, stage)
    dtypes = [each.fused.layers[0].qkv_matrix().weight.dtype for each in (held, cast)]
    assert dtypes == [torch.bfloat16, torch.float32]
    assert {weight.dtype for weight in held.weights.values()} == {torch.float32}
    # A GPU adds up some gradients in no fixed order.
    tolerance = 0.01 if device.type == "cuda" else 1e-4
    assert max(map(error, losses_and_gradients(held), losses_and_gradients(cast))) < tolerance


@pytest.mark.parametrize("name", ["relations", "consolidate"])
def test_activation_checkpointing_saves_less_and_changes_nothing(shared_project, device, name):
    outcomes, saved = [], []

    def note(tensor):
        saved[-1] += tensor.nbytes
        return tensor

    for setting in ("false", "true"):
        stage = stage_with(
            shared_project(), name, "precision=fp32", f"activation_checkpointing={setting}"
        )
        learner = learner_on(device, stage)
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outcomes.append(losses_and_gradients(learner))
    assert max(map(error, *outcomes)) < 1e-5
    assert saved[1] < saved[0] / 2


@pytest.mark.parametrize("name", ["descriptions", "consolidate"])
@pytest.mark.parametrize("setting", ["precision=fp32", "precision=bf16", CHECKPOINTING])
def test_three_graphs_serve_all_layers_and_batches(shared_project, device, backend, name, setting):
    """The first layer's input needs no gradient, and the loss has one. A break would raise."""
    settings = "dropout=0", "precision=fp32", setting
    plain, fast = (
        stage_with(shared_project(), name, *settings, f"compile={each}")
        for each in ("false", "true")
    )
    assert len({len(part.batch.rows) for part in whole_batches(fast, 0, 8)}) > 2
    outcomes = [losses_and_gradients(learner_on(device, stage), 8) for stage in (fast, plain)]
    assert max(map(error, *outcomes)) < (0.03 if "bf16" in setting else 1e-4)
    assert backend.frame_count == 3


@pytest.fixture
def gpu_integers(monkeypatch):
    """Takes the GPU's kernel, which a CPU has too, however narrow the backbone is."""
    monkeypatch.setattr(products, "_CpuKernel", products._GpuKernel)
    monkeypatch.setattr("keblm_ray.model.fused.int8_pays", lambda *_: True)


@pytest.mark.usefixtures("gpu_integers")
def test_8_bits_compile_without_a_break_and_follow_the_exact_gradient(
    shared_project, device, backend
):
    settings = "descriptions", "dropout=0", "precision=bf16"
    exact, rounded = (
        losses_and_gradients(learner_on(device, stage_with(shared_project(), *settings, *more)), 4)
        for more in (["compile=false"], ["compile=true", "int8=true"])
    )
    assert 0.001 < error(rounded[1], exact[1]) < 0.1
    assert backend.frame_count == 3 + 2  # The product of queries, keys and values has two.


@pytest.mark.usefixtures("gpu_integers")
@pytest.mark.parametrize("rounding", ["fast", "slow", "broken"])
def test_8_bits_are_kept_only_if_a_whole_pass_gains(shared_project, device, monkeypatch, rounding):
    learner = learner_on(
        device, stage_with(shared_project(), "synonyms", "int8=true", "compile=true")
    )
    fused, [part], clock = learner.fused, whole_batches(learner.stage, 0, 1), Mock(now=0)

    def timed_pass(*_):
        if fused.training_products and rounding == "broken":
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        clock.now += {"fast": 1, "slow": 3}[rounding] if fused.training_products else 2
        return torch.zeros(())

    monkeypatch.setattr(auto_batch_size, "_trial_pass", timed_pass)
    monkeypatch.setattr(products, "time", Mock(perf_counter=lambda: clock.now))
    is_kept = auto_batch_size._try_int8(learner, fused.training_products, part)
    assert is_kept == bool(fused.training_products) == (rounding == "fast")


@pytest.mark.usefixtures("backend")
def test_a_compiled_layer_drops_the_same_units_when_it_is_recomputed(shared_project, device):
    settings = "dropout=0.3", "precision=bf16", "compile=true"
    outcomes = [
        losses_and_gradients(learner_on(device, stage_with(shared_project(), "descriptions", *own)))
        for own in (settings, (*settings, CHECKPOINTING))
    ]
    assert max(map(error, *outcomes)) < 0.03


class NoWaiting(TorchDispatchMode):
    """Refuses the operators that would make the host wait if their tensors were on a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(operator.tags), operator
        return operator(*args, **kwargs or {})


@contextmanager
def no_waiting(device):
    from deepspeed.accelerator import get_accelerator

    with patch.object(get_accelerator(), "synchronize", side_effect=AssertionError("it waits")):
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            yield
            torch.cuda.set_sync_debug_mode("default")
        else:
            with NoWaiting():
                yield


def step_with_deepspeed(stages, device, rendezvous):
    """In a new process, because DeepSpeed chooses its device once."""
    os.environ.update(DS_ACCELERATOR=device.type, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    from keblm_ray.train.engine import Engine

    torch.set_num_threads(1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", rank=0, world_size=1)
    outcomes = []
    for stage in stages:
        engine = Engine(learner_on(device, stage))
        first, *later = whole_batches(stage, 0, 4)
        losses = [engine.step(first, update_of(stage, first))]
        with no_waiting(device):
            losses += [engine.step(part, update_of(stage, part)) for part in later]
        moments = [dict(engine.state())[f"exp_avg/{name}"].flatten() for name in engine.weights]
        outcomes.append((torch.stack(losses).tolist(), torch.cat(moments).tolist()))
    dist.destroy_process_group()
    return outcomes


def test_deepspeed_steps_as_plain_torch_does_and_never_waits(shared_project, device, tmp_path):
    stages = [
        stage_with(shared_project(), name, "dropout=0", "precision=bf16", "clip=1", f"zero={zero}")
        for name, zero in zip(STAGES * 2, [0, 1, 2, 0, 1, 1, 2, 1, 1, 2], strict=True)
    ]
    fp16 = stage_with(shared_project(), "descriptions", "dropout=0", "precision=fp16", "clip=1")
    stages += [fp16.with_settings(zero=zero) for zero in range(3)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.submit(step_with_deepspeed, stages, device, tmp_path / "group").result()

    for stage, (losses, moments) in zip(stages, outcomes, strict=True):
        if stage.objective.precision == "fp16":  # Plain torch would not scale its loss.
            stage = stage_with(shared_project(), "descriptions", "dropout=0", "precision=fp32")
        learner, expected = learner_on(device, stage), []
        adam = torch.optim.AdamW(learner.weights.values(), LR, weight_decay=0)
        for part in whole_batches(stage, 0, 4):
            adam.zero_grad(set_to_none=False)
            (loss := learner.loss(part)).backward()
            torch.nn.utils.clip_grad_norm_(learner.weights.values(), 1)
            adam.step()
            expected.append(loss.item())
        assert losses == pytest.approx(expected, rel=0.02)
        means = [adam.state[weight]["exp_avg"].flatten() for weight in learner.weights.values()]
        assert error(torch.tensor(moments), torch.cat(means).cpu()) < 0.05


def test_the_search_leaves_the_names_on_the_host(device, monkeypatch):
    monkeypatch.setattr("keblm_ray.linking.index.NAMES_IN_A_BLOCK", 64)
    torch.manual_seed(0)
    names, queries = (torch.nn.functional.normalize(torch.randn(n, 2048)) for n in (1000, 3))
    texts, concepts = pa.array(map(str, range(1000))), np.arange(1000) % 200
    index = Index(texts, concepts, lambda own: lambda: names[list(map(int, own))], ngram_weight=0.2)
    search = partial(index.search, ["no", "shared", "trigram"], queries.to(device), 5)
    best = (queries @ names.T).view(3, 5, 200).amax(1).topk(5)
    found = search()
    assert [[concepts[hit.row] for hit in own] for own in found] == best.indices.tolist()
    scores = torch.tensor([[hit.rank_score for hit in own] for own in found])
    torch.testing.assert_close(scores, 0.8 * best.values)
    assert peak_bytes(search, device) < names.nbytes / 4


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3), ("bf16", 0.03)]
)
def test_a_loaded_model_answers_as_on_the_cpu(project, device, precision, tolerance):
    project.opened()
    publish_model(plan := project.finished())
    plain = keblm_ray.load(plan.run.model.path, device="cpu")
    model = keblm_ray.load(plan.run.model.path, device=device.type, precision=precision)
    texts, names = ["big kidney", "", "eye " * 999], project.folder / "terms.obo"
    vectors, expected = model.embed(texts, pooling="mean"), plain.embed(texts, pooling="mean")
    assert vectors.dtype == np.float32
    distance = np.linalg.norm(vectors - expected) / np.linalg.norm(expected)
    assert distance < tolerance
    assert (distance > 1e-5) == (precision != "fp32")
    [found], [exact] = (each.link(["big kidneys"], names, top=1) for each in (model, plain))
    assert found[0].score == pytest.approx(exact[0].score, abs=tolerance)
    caches = list((project.folder / "cache").glob("**/vectors/*"))
    assert len(caches) == (1 if precision == "fp32" else 2)
