"""Running out of GPU memory, and giving it back. These need the GPU to themselves."""

import subprocess
import sys

import pytest
import torch

import shardwise as sw
from shardwise.backends.cuda import discovery
from support.models import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
LOAD_AND_CLOSE = """
import ctypes, sys, shardwise as sw
from shardwise.backends.cuda.discovery import survey

def free():
    return survey(["cuda:0"]).gpus[0].free

before = free()
llm = sw.LLM(sys.argv[1], devices=["cuda:0"], kv_cache_tokens=4_000_000)
llm.generate([1, 2, 3], max_tokens=4)
during = free()
llm.close()
flags, active = ctypes.c_uint(), ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
print(before - during, before - free(), active.value)
"""


def test_the_driver_and_torch_see_the_same_gpus():
    ours, theirs = discovery.survey().gpus, discovery.seen_by_torch("cuda")
    assert [(each.name, each.capability) for each in ours] == [(each.name, each.capability) for each in theirs]
    assert all(abs(b.free - a.free) < 2e9 for a, b in zip(ours, theirs, strict=True))


def test_close_returns_all_of_the_memory(llama_folder):
    printed = subprocess.check_output([sys.executable, "-c", LOAD_AND_CLOSE, llama_folder], timeout=180)
    taken, kept, caller_has_a_context = map(int, printed.split())
    assert taken > 2e9
    assert kept < 16e6
    assert not caller_has_a_context


def test_a_call_that_runs_out_leaves_the_handle_usable():
    class Greedy(torch.nn.Linear):
        def forward(self, x, size=1):
            return super().forward(x) + x.new_zeros(size)[0]

    net, x = Greedy(4, 4), torch.ones(4)
    with sw.parallelize(net, devices=["cuda:0"]) as handle:
        with pytest.raises(sw.ShardwiseError, match=r"GPU memory.*\(1,099,511,627,776 bytes\).*smaller inputs"):
            handle(x, 1 << 38)
        assert_close(handle(x), net(x).detach())


def test_a_model_that_is_too_large(llama_folder, monkeypatch):
    too_large = {
        "devices": ["cuda:0"],
        "random_weights": True,
        "config_overrides": {"hidden_size": 65_536, "intermediate_size": 1 << 20, "head_dim": 16},
    }
    with pytest.raises(sw.ShardwiseError, match=r"Not enough memory.*bytes.*The GPU cuda:0.*quantize"):
        sw.LLM(llama_folder, **too_large)
    # As when another process takes the memory after it was measured.
    roomy = discovery.Survey([discovery.Gpu("cuda:0", "Roomy", (9, 0), 1 << 50, 1 << 50)])
    monkeypatch.setattr(discovery, "survey", lambda measured=None: roomy)
    huge_cache = {"random_weights": True, "config_overrides": {"head_dim": 128}, "kv_cache_tokens": 1 << 28}
    with pytest.raises(sw.ShardwiseError, match=r"Rank 0 ran out of GPU memory.*bytes.*kv_cache_tokens"):
        sw.LLM(llama_folder, devices=["cuda:0"], **huge_cache)
