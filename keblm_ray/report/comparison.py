from keblm_ray.report.tables import NO_TASKS  # noqa: F401  # forward
