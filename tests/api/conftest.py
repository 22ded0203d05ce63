from tests.tasks.conftest import project  # noqa: F401
