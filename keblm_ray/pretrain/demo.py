from keblm_ray.pretrain.driver import demo_recipe  # noqa: F401  # forward
