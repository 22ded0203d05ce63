from keblm_ray.sources.reading.objects import json_lines as json_lines  # noqa: F401  # forward
from keblm_ray.sources.reading.objects import read_json as read_json  # noqa: F401  # forward
