from keblm_ray.cluster.startup import cluster_address  # noqa: F401  # forward
