from keblm_ray.sources.umls import UmlsNames as UmlsNames  # noqa: F401  # forward
