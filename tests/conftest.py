import pytest
from hypothesis import HealthCheck, settings

import nbtensor as nbt

# Property tests draw the same examples on every run.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    nbt.random.seed(0)
