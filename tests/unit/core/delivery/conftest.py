import pytest

from hoplite_core.delivery.client import updater
from tests.support.delivery import create_provider_for_backend
from tests.support.seaweed import isolate_from_aws


@pytest.fixture(autouse=True)
def _aws_isolation(monkeypatch):
    isolate_from_aws(monkeypatch)


@pytest.fixture
def provider(request, tmp_path):
    """A provider with no release. Its bucket is local, or on SeaweedFS if the test parametrizes it with "s3"."""
    return create_provider_for_backend(request, tmp_path / "acme")


@pytest.fixture
def consumer_store(provider, tmp_path):
    """The store of the consumer "alice", who has installed release 1."""
    provider.add_release()
    store = provider.invite_consumer(tmp_path / "alice")
    updater.pull_releases(store)
    return store
