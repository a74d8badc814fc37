"""Ranks that map their packed weights from the cache answer exactly as those that packed them."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from transformers import Olmo2Config, Olmo2ForCausalLM

import shardwise as sw
from shardwise.checkpoint.code_version import code_version
from shardwise.frontend.llm import engine_of
from shardwise.quantization.schemes import SCHEME_BITS
from support.adapters import trained
from support.gguf_cases import mixed
from support.gguf_files import converted, write
from support.models import PROMPT, assert_matches, saved, tiny
from support.processes import run_in_ranks
from support.published import publish

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}  # which has a factor for each row
ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
CASES = {
    **{kind: ("qwen2", {"quantize": kind}) for kind in SCHEME_BITS},
    "nvfp4": ("nvfp4", {}),
    "gguf": ("model.gguf", {}),
    "act-order": ("act-order", {}),
    "saved": ("saved", {}),
    "experts": ("mixtral", {"expert_parallel": True}),
    "stages": ("qwen2", {"pp": 2, "tp": 1}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in ("qwen2", "mixtral"):
        saved(tiny(family), root / family)
    saved(tiny("qwen2"), root / "edited")
    trained(tiny("qwen2"), root / "adapter")
    publish(tiny(), root / "nvfp4", NVFP4)
    publish(tiny(), root / "act-order", ACT_ORDER)
    write(root / "model.gguf", *converted(tiny(), mixed)[:2])
    with sw.LLM(root / "qwen2", quantize="int4") as llm:
        llm.save(root / "saved")
    time.sleep(2.1)  # newer files are not cached, since a change to them might not show
    return root


@pytest.fixture(autouse=True)
def cache(model_cache):
    return model_cache


def is_hit(llm):
    """The ranks then read only vectors."""
    return engine_of(llm).client.pool.shared_state.loaded.sum() < 0.2 * engine_of(llm).info.parameters


@pytest.mark.sweep("int4|nvfp4|gguf")
@pytest.mark.parametrize("case", CASES)
def test_a_second_start_gives_the_same_logits_and_saves_the_same(case, models, tmp_path):
    (name, options), logits = CASES[case], []
    for run, size in enumerate([256, 512]):
        with sw.LLM(models / name, **{"tp": 2, "kv_cache_tokens": size} | options) as llm:
            assert is_hit(llm) == bool(run)
            logits.append(llm.logits(PROMPT))
            llm.save(tmp_path / str(run))
    assert torch.equal(*logits)
    first, second = ([path.read_bytes() for path in sorted(tmp_path.glob(f"{run}/*.safetensors"))] for run in (0, 1))
    assert first == second != []


@pytest.mark.slow
def test_the_entry_of_a_draft_holds_nothing_of_a_model_on_its_own_code(models, tmp_path, cache):
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = Olmo2Config(**sizes, num_hidden_layers=1, max_position_embeddings=512, eos_token_id=None)
    folder = saved(model := Olmo2ForCausalLM(config).eval(), tmp_path / "olmo2")
    for entries in (0, 1):
        assert len(list(cache.glob("?" * 64))) == entries
        with sw.LLM(folder, draft=models / "qwen2", tp=1) as llm:
            assert_matches(llm, model)


def test_an_entry_is_mapped_and_may_be_cut_before_or_deleted_after(models, cache):
    model = tiny("qwen2")
    sw.LLM(models / "qwen2", tp=2).close()
    cut, whole = cache.glob("?" * 64)
    os.truncate(cut, size := cut.stat().st_size // 2)
    with sw.LLM(models / "qwen2", tp=2) as llm:
        assert_matches(llm, model)
    assert cut.stat().st_size > size
    with sw.LLM(models / "qwen2", tp=2) as llm:
        maps = "".join(Path(f"/proc/{rank.pid}/maps").read_text() for rank in llm.ranks)
        assert (str(cut) in maps and str(whole) in maps) or sw.system.has_several_nodes()
        shutil.rmtree(cache)
        assert_matches(llm, model)


def test_an_entry_that_the_disk_has_damaged_is_made_again(models, cache):
    sw.LLM(models / "qwen2", tp=1).close()
    [entry] = cache.glob("?" * 64)
    status, sound = entry.stat(), entry.read_bytes()
    entry.write_bytes(sound[:4096] + bytes(4096) + sound[8192:])
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    with sw.LLM(models / "qwen2", tp=1) as llm:
        assert_matches(llm, tiny("qwen2"))
    assert entry.read_bytes()[:8192] == sound[:8192]


def test_what_changes_the_weights_misses(models):
    folder = models / "edited"
    for options in [{}, {"dtype": "bfloat16"}, {"tp": 2}, {"tp": 2, "shares": [1, 2]}, {"adapter": models / "adapter"}]:
        with sw.LLM(folder, **{"tp": 1} | options) as llm:
            assert not is_hit(llm), options
    path, other = folder / "model.safetensors", tiny("qwen2", seed=1)
    status, content = path.stat(), (saved(other, models / "other") / path.name).read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for pause in (0, 2.1):
        time.sleep(pause)
        with sw.LLM(folder, tp=1) as llm:
            assert_matches(llm, other)


def test_on_several_nodes_a_rank_reads_the_entry_into_its_own_memory(models, cache, tmp_path, monkeypatch):
    run_in_ranks(monkeypatch, tmp_path, "from shardwise import system; system.has_several_nodes = lambda: True")
    sw.LLM(models / "qwen2", tp=1, threads=2).close()
    with sw.LLM(models / "qwen2", tp=1, threads=2) as llm:
        assert is_hit(llm)
        assert str(cache) not in Path(f"/proc/{llm.ranks[0].pid}/maps").read_text()
        assert_matches(llm, tiny("qwen2"))


def test_the_code_version_follows_the_sources(tmp_path, monkeypatch):
    (source := tmp_path / "inner/module.py").parent.mkdir()
    monkeypatch.setattr(sw, "__file__", str(tmp_path / "__init__.py"))
    versions = []
    for text in ("a = 1", "a = 2"):
        source.write_text(text)
        assert code_version() is None  # this process may have imported the former
        time.sleep(0.02)
        monkeypatch.setattr(sw, "_IMPORTED_NS", time.time_ns())
        versions += [code_version(), code_version()]
    assert versions[0] == versions[1] != versions[2] == versions[3]
