import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from keblm_ray.cluster.connection import LocalResources
from keblm_ray.model.device import choose_device


@pytest.fixture(autouse=True)
def large_node(monkeypatch):
    monkeypatch.setattr("keblm_ray.cluster.ray_internals.count_cpus", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in [x for x in os.environ if x.startswith(("SLURM_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (16, None, None)),
        ({"JOB_ID": 1, "CPUS_ON_NODE": 4, "MEM_PER_NODE": 8192}, (4, 8 << 30, 0)),
        ({"JOB_ID": 1, "CPUS_ON_NODE": 4, "MEM_PER_CPU": 1024}, (4, 4 << 30, 0)),
        ({"JOB_ID": 1, "CPUS_ON_NODE": 32, "MEM_PER_NODE": 0}, (16, None, 0)),
    ],
)
def test_only_what_was_given_is_taken(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert LocalResources.detect() == LocalResources(*expected)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert LocalResources.detect().gpus is None


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("symmetric-run --address node1:6379 --", "node1:6379"),
        ("symmetric-run --min-nodes 2 --address=node1:6379 --", "node1:6379"),
        ("other --address node1:6379", "None"),
    ],
)
def test_the_cluster_of_symmetric_run_is_found_by_its_command_line(words, expected):
    """The real command ends with `ray stop`, so a parent with its words stands in for it."""
    child = "from keblm_ray.cluster.startup import cluster_address as f; print(f())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    printed = subprocess.check_output([sys.executable, "-c", parent, *words.split()], text=True)
    assert printed.strip() == expected


def old_card(monkeypatch, capability):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "get_device_capability": capability,
        "get_device_name": "Tesla V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize("machine", ["Apple GPU", "V100 is too old", "cannot reach"])
def test_a_gpu_that_torch_cannot_use_leaves_the_run_its_cores(monkeypatch, caplog, machine):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if machine == "Apple GPU":
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    elif machine == "cannot reach":
        monkeypatch.setattr("keblm_ray.model.device.NVIDIA_DRIVER", Path(__file__))
    else:
        old_card(monkeypatch, (7, 0))
    assert LocalResources.detect() == LocalResources(16, None, 0)
    [line] = caplog.messages
    assert machine in line
    assert choose_device().type == "cpu"


def test_the_oldest_gpu_that_torch_was_built_for_is_used(monkeypatch, caplog):
    old_card(monkeypatch, (7, 5))
    assert (LocalResources.detect().gpus, caplog.messages, choose_device().type) == (
        None,
        [],
        "cuda",
    )


def test_the_drivers_own_arithmetic_keeps_to_its_share(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    torch.set_num_threads(2)
    choose_device()
    assert torch.get_num_threads() == 1


def test_an_old_second_card_is_named_and_leaves_the_first_for_inference(monkeypatch, caplog):
    old_card(monkeypatch, None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (6, 1)].__getitem__)
    assert (LocalResources.detect().gpus, choose_device().type) == (0, "cuda")
    assert "hide it with CUDA_VISIBLE_DEVICES" in caplog.text
