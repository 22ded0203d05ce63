from keblm_ray.linking.calibration import calibrate_on_dev as on_dev  # noqa: F401  # forward
from keblm_ray.linking.calibration import calibrate_on_names as on_own_names  # noqa: F401  # forward
