from keblm_ray.pretrain.pipeline import overview_of as overview_of  # noqa: F401  # forward
