from keblm_ray.model.huggingface import (
    load_for_pretraining,  # noqa: F401  # forward
    load_tokenizer,  # noqa: F401  # forward
)
from keblm_ray.model.huggingface import load_masked_lm as load_model  # noqa: F401  # forward
from keblm_ray.model.loader import find_backbone  # noqa: F401  # forward
