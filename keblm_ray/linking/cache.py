from keblm_ray.linking.storage import cached_dictionary as cached_dictionary  # noqa: F401  # forward
