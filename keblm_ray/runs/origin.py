from keblm_ray.runs.metadata import RunMetadata as Origin  # noqa: F401  # forward
