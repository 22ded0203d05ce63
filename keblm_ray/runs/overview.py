from keblm_ray.runs.folder import Overview as Overview  # forward
