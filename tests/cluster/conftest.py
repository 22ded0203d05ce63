import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest

from tests.cluster.machines import Cluster
from tests.cluster.runs import Run


def run_on(store, project, autoscaling):
    folder = Path(mkdtemp(prefix="ray"))  # pytest's own are too long for the path of a socket.
    cluster = Cluster(folder, store, autoscaling)
    try:
        run = Run(cluster, project)
        cluster.wait()
        yield run
    finally:
        cluster.stop()
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def autoscaled(store, project, one_worker):
    """A run on the cluster of `cluster/local.yaml`."""
    yield from run_on(store, project, autoscaling=True)


@pytest.fixture
def by_hand(store, project, one_worker):
    """A run on a head without CPUs, to which the test adds raylets."""
    yield from run_on(store, project, autoscaling=False)
