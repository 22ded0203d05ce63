from keblm_ray.cluster.parallel import run_parallel as fan_out  # noqa: F401  # forward
