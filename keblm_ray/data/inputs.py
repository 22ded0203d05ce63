from keblm_ray.data.prepared_source import PlannedInput as PlannedInput  # noqa: F401  # forward
