from keblm_ray.data.shards import Build as Build  # noqa: F401  # forward
from keblm_ray.data.shards import BuildTask as Job  # noqa: F401  # forward
from keblm_ray.data.shards import run_builds as run_builds  # noqa: F401  # forward
