import pytest

import keblm_ray
from keblm_ray.pretrain.publish import publish_model
from tests.project import Project


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    """Gives a finished run on each architecture, with weights far from their start."""
    folders = {}

    def get(model_type="bert"):
        if model_type not in folders:
            project = Project.create(tmp_path_factory.mktemp(model_type), model_type)
            publish_model(project.finished())
            folders[model_type] = project.out
        return folders[model_type]

    return get


@pytest.fixture(scope="package")
def model(runs):
    return keblm_ray.load(runs())
