from keblm_ray.model.hub import stated_pooling  # noqa: F401  # forward
