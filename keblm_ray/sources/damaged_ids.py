from keblm_ray.sources.reading.sheets import ROUNDED_ID_ADVICE as ADVICE  # noqa: F401  # forward
from keblm_ray.sources.reading.sheets import ROUNDED_ID as ROUNDED  # noqa: F401  # forward
