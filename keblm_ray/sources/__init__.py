"""Each input format turns one kind of file into the same Arrow tables."""

from keblm_ray.config.registry import Registry
from keblm_ray.sources.base import Source

FORMATS = Registry[Source]("keblm_ray.sources", "format", Source)
