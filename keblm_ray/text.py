from keblm_ray.errors import printable as printable  # noqa: F401  # forward
