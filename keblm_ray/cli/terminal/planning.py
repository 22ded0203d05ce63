from keblm_ray.cli.planning import print_check  # noqa: F401  # forward
from keblm_ray.cli.planning import print_estimate  # noqa: F401  # forward
from keblm_ray.cli.planning import print_plan  # noqa: F401  # forward
from keblm_ray.cli.planning import print_projection  # noqa: F401  # forward
