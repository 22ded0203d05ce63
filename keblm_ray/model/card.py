from keblm_ray.model.manifest import SEAL_START as SEAL_START  # forward
