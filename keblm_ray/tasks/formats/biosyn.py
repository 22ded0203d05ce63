from keblm_ray.tasks.formats.records import read_biosyn as read_queries  # noqa: F401  # forward
