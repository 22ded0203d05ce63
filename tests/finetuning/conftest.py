from tests.tasks.conftest import pretrained, project  # noqa: F401
