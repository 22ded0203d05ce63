from keblm_ray.store.lease import Lease as Claim  # noqa: F401  # forward
from keblm_ray.store.lease import hold_lease as claimed  # noqa: F401  # forward
from keblm_ray.store.lease import reserve_folder as take_folder  # noqa: F401  # forward
