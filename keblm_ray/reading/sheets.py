from keblm_ray.sources.reading.sheets import Sheet as Sheet  # noqa: F401  # forward
from keblm_ray.sources.reading.sheets import normalize_title as plain  # noqa: F401  # forward
