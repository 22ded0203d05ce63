from keblm_ray.objectives.presets import PRESETS as OBJECTIVES  # noqa: F401  # forward
