import json

import pytest

import shardwise as sw
from shardwise.host import Host
from support.hosts import fake_host
from support.models import PROMPT, SIZES


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tensor_parallel_size": 2}, "Use 'tp'"),
        ({"device_map": "auto"}, "Use 'devices'"),
        ({"tp": 0}, "tp"),
        ({"tp": "2"}, "'2'"),
        ({"tp": 10**6}, "1000000"),
        ({"tp": 2, "shares": [1, 1, 1]}, "shares has 3"),
        ({"shares": [1, 0]}, "shares"),
        ({"shares": 2}, "shares"),
        ({"tp": 3, "devices": ["cpu", "cpu"]}, "devices has 2"),
        ({"devices": "tpu"}, "tpu"),
        ({"devices": ["cuda:99"]}, "cuda:99"),
        ({"dtype": "int8"}, "int8"),
        ({"backend": "fast"}, "fast"),
        ({"threads": 0}, "threads"),
        ({"timeout": -1}, "timeout"),
        ({"memory_fraction": 1.5}, "1.5"),
        ({"max_context": 5000}, "end at 1024"),
        ({"kv_cache_tokens": 0}, "kv_cache_tokens"),
        ({"tokenizer": 5}, "tokenizer"),
    ],
)
def test_a_bad_option_names_its_fault(llama_folder, options, named):
    with pytest.raises(sw.ShardwiseError, match=named) as caught:
        sw.LLM(llama_folder, **options)
    assert isinstance(caught.value, ValueError)


def test_an_instruction_set_that_the_processor_lacks(llama_folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_ISA", "sse9")
    with pytest.raises(sw.ShardwiseError, match=r"SHARDWISE_ISA.*sse9"):
        sw.LLM(llama_folder)


def limit_memory(monkeypatch, root, limit):
    host = fake_host(root, {"sys/fs/cgroup/memory.max": str(limit), "sys/fs/cgroup/memory.current": "0"})
    monkeypatch.setattr(Host, "free_memory", lambda _, free=host.free_memory(): free)  # noqa: B008


def test_too_little_memory_is_reported_before_weights_are_sought(tmp_path, monkeypatch):
    config = SIZES["llama"] | {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 10_000_000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    limit_memory(monkeypatch, tmp_path, 2_000_000_000)
    with pytest.raises(sw.ShardwiseError, match=r"needs .* bytes\), of which 2.6 GB .*container.*2,000,000,000 bytes"):
        sw.LLM(tmp_path, tp=2)


@pytest.mark.parametrize(
    ("stated", "options", "named"),
    [
        ({"quantization_config": {"quant_method": "fp8"}, "dtype": "bfloat16"}, {"pp": 3}, "only 2 layers"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"expert_parallel": True}, "mixture of experts"),
        ({}, {"max_context": 5000}, "end at 1024"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"quantize": "int8"}, "is fp8 already"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, {"quantize": "int8"}, "is int4 already"),
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 4, "dynamic": {".*mlp": {"bits": 8}}}},
            {"quantize": "fp8"},
            "is int4 and int8 already",
        ),
    ],
)
def test_options_are_checked_before_weights_of_unknown_size_are_sought(stated, options, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES["llama"] | {"model_type": "llama"} | stated))
    with pytest.raises(ValueError, match=named):
        sw.LLM(tmp_path, tp=1, **options)


def test_the_context_shrinks_to_fit_memory(endless_folder, tmp_path, monkeypatch, caplog):
    limit_memory(monkeypatch, tmp_path, 200_000_000)
    with sw.LLM(endless_folder, tp=2) as llm:
        assert 100_000 < llm.max_context < 200_000_000 / 512
        assert f"max_context is {llm.max_context}" in caplog.text
        assert len(llm.generate(PROMPT, max_tokens=2)[0].token_ids) == 2
    with pytest.raises(sw.ShardwiseError, match="cache of 1000000 tokens"):
        sw.LLM(endless_folder, tp=2, kv_cache_tokens=1_000_000)
