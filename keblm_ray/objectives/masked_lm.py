from keblm_ray.objectives.losses import token_loss  # noqa: F401  # forward
from keblm_ray.objectives.texts import MaskedTextObjective as MaskedLM  # noqa: F401  # forward
from keblm_ray.objectives.texts import mask_tokens as mask  # noqa: F401  # forward
