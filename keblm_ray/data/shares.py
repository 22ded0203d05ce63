from keblm_ray.data.shards import RangeReader as Reader  # noqa: F401  # forward
from keblm_ray.data.shards import PartitionGroup as Share  # noqa: F401  # forward
from keblm_ray.data.shards import PendingPartition as Target  # noqa: F401  # forward
from keblm_ray.data.shards import range_reader as reading  # noqa: F401  # forward
from keblm_ray.data.shards import pending_groups as shares_left  # noqa: F401  # forward
