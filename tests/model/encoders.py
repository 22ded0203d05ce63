"""Small sentence encoders, in the layouts that sentence-transformers has saved over the years."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

CURRENT = Path(__file__).parents[2] / ".venv/current/bin/python"


def require_current_libraries():
    if not CURRENT.exists():
        pytest.skip("`make test` installs the current libraries")


def published_vectors(texts, encoders, **environment):
    """Runs `publisher.py`."""
    require_current_libraries()
    done = subprocess.run(
        [CURRENT, "-P", Path(__file__).with_name("publisher.py")],
        input=json.dumps([texts, encoders]),
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_json(file, content):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(json.dumps(content))


def add_modules(
    folder, flags=("mean_tokens",), dense=None, normalize=False, prompt=None, pickled=False, **keys
):
    """Makes a backbone an encoder as versions 2 to 5 did. `dense` is that layer's width."""
    folder, kinds = Path(folder), ["Transformer", "Pooling"]
    pooling = {f"pooling_mode_{flag}": flag in flags for flag in ("mean_tokens", *flags)}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32} | pooling)
    if dense:
        kinds.append("Dense")
        sizes = {"in_features": 32 * len(flags), "out_features": dense, "bias": True}
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        write_json(folder / "2_Dense/config.json", sizes | activation)
        torch.manual_seed(dense)
        weights = torch.nn.Linear(32 * len(flags), dense).state_dict(prefix="linear.")
        if pickled:
            torch.save(weights, folder / "2_Dense/pytorch_model.bin")
        else:
            safetensors.torch.save_file(weights, folder / "2_Dense/model.safetensors")
    kinds += ["Normalize"] * normalize
    listed = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}" if at else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40} | keys)
    if prompt:
        prompts = {"prompts": {"query": prompt, "document": ""}, "default_prompt_name": "query"}
        write_json(folder / "config_sentence_transformers.json", prompts)
    return folder
