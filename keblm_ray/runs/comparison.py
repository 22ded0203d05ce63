from keblm_ray.runs.results import Comparison  # noqa: F401  # forward
