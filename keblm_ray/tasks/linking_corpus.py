from keblm_ray.tasks.linking_data import LinkingData as Mentions  # noqa: F401  # forward
from keblm_ray.tasks.linking_data import Query  # noqa: F401  # forward
