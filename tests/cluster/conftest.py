from tests.real.conftest import site  # noqa: F401
