from keblm_ray.report.pages import read_run as read_facts  # noqa: F401  # forward
