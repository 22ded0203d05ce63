from keblm_ray.tasks.formats.records import read_pairs  # noqa: F401  # forward
