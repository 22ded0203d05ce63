from keblm_ray.model.device import (
    any_rows,  # noqa: F401  # forward
    compiled,  # noqa: F401  # forward
)
