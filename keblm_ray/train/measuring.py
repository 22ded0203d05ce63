from keblm_ray.train.profiling import Action  # noqa: F401  # forward
from keblm_ray.train.profiling import bytes_held  # noqa: F401  # forward
from keblm_ray.train.profiling import peak_bytes  # noqa: F401  # forward
from keblm_ray.train.profiling import seconds  # noqa: F401  # forward
