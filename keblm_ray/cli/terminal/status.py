from keblm_ray.cli.progress import print_status as print_status  # noqa: F401  # forward
