"""Saves sentence encoders with sentence-transformers, and prints their vectors.

It reads and prints JSON, since it runs in another environment. Each encoder has a name, and either
the keys of `build`, or none if it only has to be loaded.
"""

import json
import sys
from contextlib import redirect_stdout

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules


def build(folder, backbone, pooling, after=(), transformer=None, model=None, safetensors=True):
    torch.manual_seed(0)
    parts = [modules.Transformer(backbone, **transformer or {}), modules.Pooling(32, **pooling)]
    for kind, keys in after:
        if "activation_function" in keys:
            keys["activation_function"] = getattr(torch.nn, keys["activation_function"])()
        parts.append(getattr(modules, kind)(**keys))
        for weight in parts[-1].parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    encoder = SentenceTransformer(modules=parts, **model or {})
    encoder.save(folder, create_model_card=False, safe_serialization=safetensors)


if __name__ == "__main__":
    texts, encoders = json.load(sys.stdin)
    found = {}
    with redirect_stdout(sys.stderr):
        for name, keys in encoders.items():
            if keys:
                build(name, **keys)
            found[name] = SentenceTransformer(name, device="cpu").encode(texts).tolist()
    json.dump(found, sys.stdout)
