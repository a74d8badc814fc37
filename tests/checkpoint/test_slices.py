"""No process holds the whole model."""

from pathlib import Path

import pytest
import torch

import shardwise as sw
from support.models import PROMPT, saved, tiny
from support.processes import peak_memory

pytestmark = pytest.mark.fresh_processes


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "vocab_size": 1024}
    return saved(tiny(num_attention_heads=16, num_key_value_heads=16, **sizes), tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("backend", ["cpu", "reference", None])
@pytest.mark.sweep("cpu")
def test_each_rank_peaks_near_its_half_and_the_caller_holds_none(large_folder, llama_folder, backend, tmp_path):
    def peaks(folder):
        if not backend:
            sw.plan(folder, tp=2)  # the probe's own working memory is no copy of the model
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before = peak_memory("self")
        with sw.LLM(folder, tp=2, backend=backend) if backend else sw.load(folder, tp=2) as model:
            model.generate(PROMPT, max_tokens=2) if backend else model(torch.tensor([PROMPT]))
            caller = peak_memory("self") - before
            if not backend and folder == large_folder:
                model.save(tmp_path)
                assert peak_memory("self") - before < 0.25 * size
            return caller, max(peak_memory(rank.pid) for rank in model.ranks)

    size = (large_folder / "model.safetensors").stat().st_size
    (_, tiny_rank), (caller, rank) = peaks(llama_folder), peaks(large_folder)
    assert 0.45 * size < rank - tiny_rank < 0.65 * size
    assert caller < 0.05 * size
