from keblm_ray.tasks.formats.passages import read_i2b2_2010 as read_2010  # noqa: F401  # forward
from keblm_ray.tasks.formats.passages import read_i2b2_2012 as read_2012  # noqa: F401  # forward
