from keblm_ray.linking.calibration import Evidence as Evidence  # noqa: F401  # forward
from keblm_ray.linking.calibration import Coverage as Coverage  # noqa: F401  # forward
from keblm_ray.linking.calibration import coverage as coverage  # noqa: F401  # forward
