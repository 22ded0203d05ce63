from keblm_ray.data.building import ExcludedNames  # noqa: F401  # forward
from keblm_ray.data.building import is_among  # noqa: F401  # forward
