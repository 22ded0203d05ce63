from keblm_ray.objectives.synonyms import SynonymsInfoNCE as SynonymPairs  # noqa: F401  # forward
