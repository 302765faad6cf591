import pytest
from local_clusters import local_client


@pytest.fixture(scope="session")
def _shared_client():
    with local_client() as client:
        yield client


@pytest.fixture
def client(_shared_client):
    """Two single-threaded worker processes. A nanny restarts one that a test kills."""
    _shared_client.wait_for_workers(2, timeout=120)
    return _shared_client
