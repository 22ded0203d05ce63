from keblm_ray.sources.reading.records import Column as Column  # noqa: F401  # forward
from keblm_ray.sources.reading.records import Encoding as Encoding  # noqa: F401  # forward
from keblm_ray.sources.reading.records import TableKeys as TableKeys  # noqa: F401  # forward
