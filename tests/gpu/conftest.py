import re

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and benchmarks/gpu.sh or TEST_ON_GPU=1")


@pytest.fixture(params=["1", "2 on one GPU", "3 on one GPU", "2 GPUs"])
def devices(request):
    ranks = int(request.param[0])
    if request.param.endswith("GPUs") and torch.cuda.device_count() < ranks:
        pytest.skip("There is only one GPU")
    return [f"cuda:{rank if request.param.endswith('GPUs') else 0}" for rank in range(ranks)]


@pytest.fixture
def _no_fall_back(caplog):
    """After one, the answers would be right without the kernels or the graphs."""
    yield
    notices = [each.getMessage() for each in caplog.get_records("call") if each.name == "shardwise"]
    assert not [each for each in notices if not re.search("runs on transformers' code|ranks share", each)]
