"""The two halves of latent attention's kv_b_proj, which ranks hold quantized."""

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.tensors.sources import whole
from support.conformance import LONG, check
from support.cuda import on_ranks
from support.gguf_cases import tiny_case
from support.gguf_files import converted, write
from support.models import PROMPT, assert_close, logits_of, saved, tiny

pytestmark = pytest.mark.slow
ATTENTION = "model.layers.1.self_attn"


def of_halves(name):
    return "Q4_0" if "attn_k_b" in name else "Q8_0" if "attn_v_b" in name else "F32"


@pytest.mark.parametrize("case", ["cpu", "reference", "cuda"])
@pytest.mark.sweep("cpu")
def test_the_blocks_of_a_gguf_file_are_held_and_saved_as_they_are(case, tmp_path):
    metadata, tensors, model = converted(tiny_case("deepseek_v3"), of_halves)
    options = on_ranks(2) if case == "cuda" else {"tp": 2, "backend": case, "shares": [1e-4, 1]}
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), **options | {"dtype": "float32"}) as llm:
        check(llm, model, [PROMPT[:9]], new_tokens=2)
        llm.save(tmp_path / "saved")
    stored = load_file(tmp_path / "saved" / "model.safetensors")
    blocks, _ = tensors["blk.1.attn_k_b.weight"]
    assert stored[f"{ATTENTION}.k_b_proj.weight"].numpy().tobytes() == blocks[..., 2:].tobytes()
    assert f"{ATTENTION}.v_b_proj.weight.int8_scales" in stored
    source = ModelSource(str(tmp_path / "saved"))
    listed = read_catalog(source, source.read_config({}))[name := f"{ATTENTION}.kv_b_proj.weight"]
    assert torch.equal(torch.tensor(listed.read(whole(listed.shape))), model.state_dict()[name])


def test_rounded_inputs_give_a_long_chunk_the_results_of_single_tokens(tmp_path):
    metadata, tensors, model = converted(tiny_case("deepseek_v3", first_k_dense_replace=2), of_halves)
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), tp=1, dtype="bfloat16") as llm:
        logits, exact = llm.logits(LONG * 3), logits_of(model, LONG * 3)
        assert torch.equal(llm.logits(LONG[:2]), logits[:2])
    assert ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.06


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.sweep("int4")
def test_quantize_rounds_them_to_the_same_bits_at_any_rank_count(kind, tmp_path):
    with sw.LLM(saved(tiny("deepseek_v3"), tmp_path / "model"), tp=3, quantize=kind) as llm:
        expected = llm.logits(PROMPT)
        llm.save(tmp_path / "first")
    with sw.LLM(tmp_path / "first", tp=1) as llm:
        assert_close(llm.logits(PROMPT), expected)
        llm.save(tmp_path / "second")
    first, second = (load_file(tmp_path / each / "model.safetensors") for each in ("first", "second"))
    assert {first[f"{ATTENTION}.{half}_b_proj.weight"].dtype for half in "kv"} == {torch.uint8}
    torch.testing.assert_close(second, first, rtol=0, atol=0)
