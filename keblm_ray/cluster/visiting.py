from keblm_ray.cluster.nodes import check_each_node as visit  # noqa: F401  # forward
from keblm_ray.cluster.nodes import launch_node_types as bring_up  # noqa: F401  # forward
from keblm_ray.cluster.nodes import missing_node_types as kinds_missing  # noqa: F401  # forward
