from keblm_ray.cli.output import new_table as new_table  # noqa: F401  # forward
from keblm_ray.cli.output import print_table as print_table  # noqa: F401  # forward
