from keblm_ray.data.prepared_source import PlannedInput as PlannedInput  # forward
