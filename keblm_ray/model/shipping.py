from keblm_ray.model.loader import find_backbone as open_backbone  # noqa: F401  # forward
from keblm_ray.model.saving import stage_backbone as share_backbone  # noqa: F401  # forward
