from keblm_ray.report.pages import write_report  # noqa: F401  # forward
