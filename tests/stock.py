"""A model folder as the stock libraries load it, by the lines of its own model card."""

import re
from contextlib import chdir

import torch


def load_stock(run):
    """The names that the card's program leaves: `model`, `tokenizer` and others."""
    program = re.search(r"```python\n(.*?)```", (run / "model/README.md").read_text(), re.DOTALL)[1]
    with chdir(run):
        exec(program, names := {})
    return names


@torch.no_grad()
def stock_states(run, texts):
    """For each text, [T, d]."""
    names = load_stock(run)
    options = {"truncation": True, "split_special_tokens": True, "return_token_type_ids": False}
    inputs = (names["tokenizer"](text, return_tensors="pt", **options) for text in texts)
    return [names["model"](**each).last_hidden_state[0] for each in inputs]
