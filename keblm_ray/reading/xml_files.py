from keblm_ray.sources.reading.markup import Element as Element  # noqa: F401  # forward
from keblm_ray.sources.reading.markup import stream_children as children  # noqa: F401  # forward
