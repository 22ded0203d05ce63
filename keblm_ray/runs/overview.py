from keblm_ray.runs.folder import Overview as Overview  # noqa: F401  # forward
