from keblm_ray.linking.index import TfIdf as TfIdf  # noqa: F401  # forward
from keblm_ray.linking.index import Trigrams as Trigrams  # noqa: F401  # forward
