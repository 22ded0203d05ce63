from keblm_ray.config.settings import as_overrides  # noqa: F401, I001  # forward
from keblm_ray.config.settings import key_error  # noqa: F401  # forward
from keblm_ray.config.settings import override  # noqa: F401  # forward
from keblm_ray.config.settings import read_yaml  # noqa: F401  # forward
from keblm_ray.config.settings import validate  # noqa: F401  # forward
