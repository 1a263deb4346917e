import pytest

from tests.support.site import Site


@pytest.fixture
def new_site(tmp_path):
    """Not started yet."""
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """`gpuyard-server up`, shared by the tests that leave it whole."""
    with Site(tmp_path_factory.mktemp("site"), GPUYARD_LOG_CAP_MIB="1") as shared:
        yield shared.up()
        assert "Traceback" not in shared.output("server")
