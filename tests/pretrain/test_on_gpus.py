"""Whole runs through Ray on real GPUs. Only `make gpu-check` has those."""

import re

import pytest
import torch

from benchmarks.backbones import save_random_bert
from tests.project import CONTRASTIVE, GPU, everywhere

pytest.importorskip("ray")
pytestmark = [*GPU, pytest.mark.slow]


@pytest.mark.parametrize(("precision", "workers"), [("auto", 1), ("fp16", 1), ("auto", 2)])
def test_every_stage_learns(project, precision, workers):
    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} GPUs")
    settings = f"precision={precision}", f"workers={workers}", "dropout=0", "steps=400"
    overrides = [each for setting in settings for each in everywhere(setting)]
    # On a random backbone, in any precision, relations stay at chance for some 600 steps.
    overrides.append("adapters.relations.steps=2000")
    done = project.keblm("run", "recipe.yaml", "device=cuda", *overrides)
    assert "cannot see" not in done.stderr
    for stage in project.summary().values():
        metric = list(stage["after"])[-1]
        gain = stage["after"][metric] - stage["before"][metric]
        assert gain < -0.1 if metric.endswith("loss") else gain > 0.1, metric


@pytest.mark.parametrize(
    ("size", "told"),
    [("null", "takes at most"), (2048, "ran out of memory with 2,048 examples in a pass")],
)
def test_a_batch_that_is_too_large_for_the_gpu_is_trained(project, size, told):
    """BERT-base, on 4 GB of the card."""
    share = 4e9 / torch.cuda.get_device_properties(0).total_memory
    adapter = f"objective: descriptions, batch_size: 2048, micro_batch_size: {size}, steps: 4"
    done = project.keblm(
        *("run", "recipe.yaml", "device=cuda", CONTRASTIVE[0], "consolidate.steps=2"),
        f"backbone={save_random_bert(project.folder / 'base', 'base')}",
        f"adapters={{d: {{{adapter}, held_out: {{share: 0.2}}}}}}",
        PYTORCH_CUDA_ALLOC_CONF=f"per_process_memory_fraction:{share:.4f}",
    )
    assert told in done.stderr
    assert bool(re.search("d restarts", done.stderr)) == (size == 2048)
    assert project.summary()["d"]["examples"] == 4 * 2048
