"""Makes backbones with random weights, which are as slow as trained ones and need no download."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizerFast

SIZES: dict[str, dict[str, Any]] = {
    "base": {"model_type": "bert"},
    "minilm": {
        "model_type": "bert",
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "intermediate_size": 1536,
    },
    "modernbert": {"model_type": "modernbert", "pad_token_id": 0, "reference_compile": False},
    "tiny": {
        "model_type": "bert",
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 512,
    },
}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def save_random_bert(folder: Path, size: str) -> str:
    """Saves a backbone with the usual vocabulary size, and no dropout in attention."""
    config = AutoConfig.for_model(attention_probs_dropout_prob=0, **SIZES[size])
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    words = [f"w{number}" for number in range(len(SPECIAL), config.vocab_size)]
    (folder / "vocab.txt").write_text("\n".join(SPECIAL + words))
    BertTokenizerFast(str(folder / "vocab.txt")).save_pretrained(folder)
    return str(folder)
