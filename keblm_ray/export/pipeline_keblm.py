"""Defines the pipeline "spans" for transformers, which gives a tagger's spans as keblm-ray does."""

from typing import Any

import numpy as np
import torch
import transformers

from .spans_keblm import find_spans


class SpanPipeline(transformers.Pipeline):
    """Takes a text or a list of texts, and answers in the form of "token-classification"."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = False
    _load_video_processor = False

    def _sanitize_parameters(self) -> tuple[dict, dict, dict]:
        return {}, {}, {}

    def preprocess(self, text: str) -> Any:
        return {"text": text}

    def _forward(self, inputs: Any) -> Any:
        texts, config = inputs["text"], self.model.config.to_dict()
        if isinstance(texts, str):
            return {"spans": find_spans(texts, self.tokenizer, config, self._logits)}
        # With a `batch_size` the library gives a list, and takes the answer apart again.
        return {"spans": [find_spans(text, self.tokenizer, config, self._logits) for text in texts]}

    def postprocess(self, outputs: Any) -> Any:
        return outputs["spans"]

    def _logits(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        tensors = {name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()}
        return self.model(**tensors).logits.float().cpu().numpy()
