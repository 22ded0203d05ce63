from keblm_ray.cli.progress import showing_progress as showing_progress  # noqa: F401  # forward
