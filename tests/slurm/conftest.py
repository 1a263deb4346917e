from tests.portal.conftest import lab  # noqa: F401
