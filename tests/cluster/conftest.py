import pytest
from local_clusters import local_client

from nbtensor.cluster import connection


@pytest.fixture(scope="module")
def _shared_client():
    """Not for the whole run: its threads allocate, which would upset the tests of memory."""
    with local_client() as client:
        yield client


@pytest.fixture
def client(_shared_client, monkeypatch):
    """Two single-threaded worker processes. A nanny restarts one that a test kills."""
    for limit in ("SCHEDULER_SECONDS", "WORKER_SECONDS", "_RELEASE_SECONDS"):
        monkeypatch.setattr(connection, limit, 120)  # the machine may be busy
    _shared_client.wait_for_workers(2, timeout=120)
    return _shared_client
