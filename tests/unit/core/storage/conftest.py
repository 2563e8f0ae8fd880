import pytest

from tests.support.delivery import create_provider_for_backend
from tests.support.seaweed import isolate_from_aws


@pytest.fixture(autouse=True)
def _aws_isolation(monkeypatch):
    isolate_from_aws(monkeypatch)


@pytest.fixture
def bucket(request, tmp_path):
    """An empty bucket. It is local, or on SeaweedFS if the test parametrizes it with "s3"."""
    return create_provider_for_backend(request, tmp_path / "workspace").bucket
