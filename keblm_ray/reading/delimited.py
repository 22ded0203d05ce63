from keblm_ray.sources.reading.sheets import DelimitedText as Delimited  # noqa: F401  # forward
