import pytest

from tests.support.network import create_isolated_host


@pytest.fixture
def host():
    """A network namespace that has only loopback, in which the drill runs."""
    with create_isolated_host() as host, host.enter_namespace():
        yield host
