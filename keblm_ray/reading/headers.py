from keblm_ray.sources.reading.records import NO_KEYS as NO_KEYS  # noqa: F401  # forward
from keblm_ray.sources.reading.records import NoHeaderError as NoHeader  # noqa: F401  # forward
from keblm_ray.sources.reading.records import find_header as by_header  # noqa: F401  # forward
