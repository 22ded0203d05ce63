import pytest
import safetensors.torch
import torch

from keblm_ray.errors import DamageError
from keblm_ray.finetuning.trial import History, Trial
from keblm_ray.store import Location
from keblm_ray.train.checkpoint import Checkpoint


def test_a_trials_checkpoint_of_format_1_opens_under_todays_names(tmp_path):
    history = bytearray(b'{"format": 1, "steps": 6}')
    tensors = {f"head.bias/{kind}": torch.randn(2) for kind in ("now", "best", "exp_avg")}
    file = Location.of(tmp_path) / "checkpoint.safetensors"
    stored = tensors | {"history": torch.frombuffer(history, dtype=torch.uint8)}
    file.write_bytes(safetensors.torch.save(stored))

    found = Checkpoint.find(file, History)
    names = "head.bias", "best/head.bias", "exp_avg/head.bias"
    assert found.progress.steps == 6
    torch.testing.assert_close(found.tensors, dict(zip(names, tensors.values(), strict=True)))


def test_one_changed_byte_in_a_checkpoint_shows(tmp_path):
    file = Location.of(tmp_path) / "checkpoint.safetensors"
    Checkpoint.snapshot(History(steps=6), [("weight", torch.zeros(4))]).write(file)
    assert Checkpoint.find(file, History).progress.steps == 6
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(DamageError, match="Delete it to start that training again"):
        Checkpoint.find(file, History)


def test_a_trials_weights_without_a_checksum_are_refused_if_cut_short(tmp_path):
    trial = Trial("", task=None, saved=None, folder=Location.of(tmp_path))
    History(steps=6).write(trial.folder / "result.json")
    weights = safetensors.torch.save({"weight": torch.zeros(4)})
    (trial.folder / "best.safetensors").write_bytes(weights)
    file = trial.best_file()
    file.write_bytes(weights[:-1])
    with pytest.raises(DamageError, match="Put it back"):
        trial.best_file()
