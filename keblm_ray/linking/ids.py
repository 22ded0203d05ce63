from keblm_ray.linking.normalization import concept_ids as concept_ids  # noqa: F401  # forward
