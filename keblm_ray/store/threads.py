from keblm_ray.store.transfers import thread_map  # noqa: F401  # forward
