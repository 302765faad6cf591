import pytest
import torch

torch.set_num_threads(1)  # the other cores run other tests


@pytest.fixture(autouse=True)
def _seeded_pytorch():
    torch.manual_seed(0)
