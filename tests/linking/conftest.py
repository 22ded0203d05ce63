from tests.inference.conftest import model, runs  # noqa: F401
