from keblm_ray.tasks.formats import SplitFiles  # noqa: F401  # forward
