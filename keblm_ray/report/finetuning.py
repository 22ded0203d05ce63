from keblm_ray.report.pages import discard_report  # noqa: F401  # forward
from keblm_ray.report.pages import write_finetuning_report  # noqa: F401  # forward
