from keblm_ray.store.location import cache_folder  # noqa: F401  # forward
