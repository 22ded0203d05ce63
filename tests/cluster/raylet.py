"""Run as `python -m tests.cluster.raylet ADDRESS CPUS GPUS`: one more node on this machine.

`ray start --address` refuses to run in the mode that keeps Ray on the loopback address.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    address, cpus, gpus = sys.argv[1:]
    parameters = RayParams(
        gcs_address=address,
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        object_store_memory=300_000_000,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    node = Node(parameters, head=False)
    signal.pause()
