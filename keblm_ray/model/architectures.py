from keblm_ray.model.backbone import ARCHITECTURES  # noqa: F401  # forward
