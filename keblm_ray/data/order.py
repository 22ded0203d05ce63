from keblm_ray.data.batches import Order  # noqa: F401  # forward
