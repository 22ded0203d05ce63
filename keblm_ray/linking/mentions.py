from keblm_ray.linking.normalization import normalize as normalize  # noqa: F401  # forward
from keblm_ray.linking.normalization import normalize_name as plain  # noqa: F401  # forward
from keblm_ray.linking.normalization import signs as signs  # noqa: F401  # forward
from keblm_ray.linking.normalization import find_abbreviations as find_abbreviations  # noqa: F401  # forward
from keblm_ray.linking.normalization import expand_abbreviations as expand  # noqa: F401  # forward
from keblm_ray.linking.normalization import split_composite as split_composite  # noqa: F401  # forward
