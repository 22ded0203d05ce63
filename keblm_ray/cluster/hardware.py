from keblm_ray.cluster.cost import CARDS  # noqa: F401  # forward
from keblm_ray.cluster.cost import SECONDS_TO_COMPILE  # noqa: F401  # forward
from keblm_ray.cluster.cost import Hardware  # noqa: F401  # forward
