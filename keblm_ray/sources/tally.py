from keblm_ray.sources.tables import Tally as Tally  # noqa: F401  # forward
