import pytest

from tests.project import Project
from tests.train import workers


@pytest.fixture(scope="session")
def two_workers(tmp_path_factory):
    """A project in which two DeepSpeed processes have done all that `workers.py` lists."""
    project = Project.create(tmp_path_factory.mktemp("two_workers"))
    for case in workers.CASES:  # So that the workers only read.
        workers.stage_of(project, case)
    workers.diverging(project, *workers.DIVERGING[0])
    workers.start(project, 2)
    return project
