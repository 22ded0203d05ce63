"""Tiny random backbones, saved as the real ones are published."""

import string

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, SentencePieceUnigramTokenizer
from tokenizers.models import Unigram
from tokenizers.processors import RobertaProcessing

from tests.ontology import WORDS

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *SPECIAL,
    *CHARACTERS,
    *(f"##{character}" for character in CHARACTERS),
    *string.punctuation,
    *WORDS,
    *["is", "has", "phenotype", "syndrome", "of", "the"],
]
CASED = [*VOCABULARY, *string.ascii_uppercase, *(f"##{x}" for x in string.ascii_uppercase)]
POSITIONS = 48


def make_config(model_type, vocab_size):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
    }
    if model_type == "distilbert":
        sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
    if model_type in ("albert", "electra"):
        sizes["embedding_size"] = 16
    if model_type == "modernbert":
        sizes |= {"num_hidden_layers": 4, "global_attn_every_n_layers": 2, "local_attention": 6}
        sizes |= {"pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3}
        sizes |= {"bos_token_id": 2, "eos_token_id": 3, "classifier_pooling": "mean"}
    if model_type == "albert":
        sizes |= {"num_hidden_layers": 4, "num_hidden_groups": 2}
    return transformers.AutoConfig.for_model(
        model_type,
        vocab_size=vocab_size,
        max_position_embeddings=POSITIONS,
        initializer_range=0.1,
        **sizes,
    )


def unigram_tokenizer(words):
    """As in XLM-R, the mask is the last token, and an unknown word begins with a lone space."""
    known = [f"▁{word}" for word in words if word]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *known, *string.printable.strip(), "<mask>"]
    backend = SentencePieceUnigramTokenizer()._tokenizer
    backend.model = Unigram([(piece, -1.0) for piece in pieces], unk_id=3)
    backend.post_processor = RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.XLMRobertaTokenizerFast(tokenizer_object=backend)


def save_backbone(
    folder, model_type="bert", *, head=True, safetensors=True, vocabulary=VOCABULARY, words=WORDS
):
    """A BERT comes as the old ones do: a bare vocab.txt, and no tokenizer configuration."""
    folder.mkdir(parents=True)
    if model_type == "xlm-roberta":
        tokenizer = unigram_tokenizer(words)
    elif "roberta" in model_type:
        bpe = ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        bpe.train_from_iterator([" ".join(words)] * 2, 400, special_tokens=special)
        tokenizer = transformers.RobertaTokenizerFast(*bpe.save_model(str(folder)))
    else:
        (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
        tokenizer = transformers.BertTokenizerFast(str(folder / "vocab.txt"))
    if model_type != "bert":
        tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    kind = transformers.AutoModelForMaskedLM if head else transformers.AutoModel
    model = kind.from_config(make_config(model_type, len(tokenizer)))
    with torch.no_grad():  # Biases of zero and norms of one would hide mistakes.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, safe_serialization=safetensors)
    return folder
