"""Backbones with random weights, which are as slow as trained ones and need no download."""

from pathlib import Path

import torch
from transformers import BertConfig, BertForMaskedLM

SIZES = {
    "base": {},
    "tiny": {
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 512,
    },
}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def save_random_bert(folder: Path, size: str) -> str:
    """With BERT's dropout, but none in attention, and a vocabulary of its size."""
    config = BertConfig(attention_probs_dropout_prob=0, **SIZES[size])
    torch.manual_seed(0)
    BertForMaskedLM(config).save_pretrained(folder)
    words = [f"w{number}" for number in range(len(SPECIAL), config.vocab_size)]
    (folder / "vocab.txt").write_text("\n".join(SPECIAL + words))
    return str(folder)
