from keblm_ray.objectives.base import Concepts  # noqa: F401  # forward
