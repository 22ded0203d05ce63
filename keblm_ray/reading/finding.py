from keblm_ray.sources.reading.files import all_files as all_files  # noqa: F401  # forward
from keblm_ray.sources.reading.files import find_files as find_files  # noqa: F401  # forward
from keblm_ray.sources.reading.files import one_file as one_file  # noqa: F401  # forward
from keblm_ray.sources.reading.files import warn_once as warn_once  # noqa: F401  # forward
from keblm_ray.sources.reading.files import ANY_NAME as ANY_NAME  # noqa: F401  # forward
