from keblm_ray.store.transfers import is_store_fault  # noqa: F401  # forward
