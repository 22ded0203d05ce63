from keblm_ray.linking.calibration import Calibration as Calibration  # noqa: F401  # forward
