import pytest

from shardwise import native


@pytest.fixture(autouse=True, params=native.module().instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("SHARDWISE_ISA", request.param)
    return request.param
