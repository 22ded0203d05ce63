from keblm_ray.model.manifest import SEAL_START as SEAL_START  # noqa: F401  # forward
