import pytest
import torch


@pytest.fixture(autouse=True)
def _unwritten_memory_holds_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
