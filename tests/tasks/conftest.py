import pytest

from keblm_ray.pretrain.publish import publish_model
from tests.project import Project
from tests.tasks.corpora import write_tasks


@pytest.fixture
def project(project):
    write_tasks(project.folder)
    return project


@pytest.fixture(scope="package")
def pretrained(tmp_path_factory):
    """The folder of a finished run, with two adapters."""
    project = Project.create(tmp_path_factory.mktemp("pretrained"))
    two = [f"{name}: {{objective: {name}}}" for name in ("descriptions", "synonyms")]
    publish_model(project.finished(f"adapters={{{', '.join(two)}}}"))
    return str(project.out)
