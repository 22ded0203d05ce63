from keblm_ray.store.record import Checksums as Checksums  # forward
from keblm_ray.store.record import checksums_of as checksums_of  # forward
from keblm_ray.store.record import damaged_files as damaged  # noqa: F401  # forward
from keblm_ray.store.record import safetensors_metadata as safetensors_metadata  # forward
