"""What only Gemma 4 has: per-layer embeddings, shared caches, and two head sizes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from support.conformance import LONG, check
from support.models import PROMPT, assert_matches, logits_of, saved, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return tiny("gemma4_text")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """As published, with keys and values for the layers that use another's."""
    path = saved(model, tmp_path_factory.mktemp("gemma4")) / "model.safetensors"
    idle = {f"model.layers.4.self_attn.{name}.weight": torch.ones(4, 4) for name in ("k_proj", "v_proj", "k_norm")}
    save_file(load_file(path) | idle, path, {"format": "pt"})
    return path.parent


@pytest.fixture(scope="module")
def small(folder):
    with sw.LLM(folder, tp=2, cache_split="heads", kv_cache_tokens=96) as llm:
        yield llm


def test_windows_free_their_blocks_beside_wider_heads(small, model):
    assert_matches(small, model, LONG * 3)


def test_embedded_prompts_must_be_the_embeddings_of_tokens(small, model):
    with torch.no_grad():
        vectors = model.get_input_embeddings()(torch.tensor(PROMPT))
        expected = model.generate(inputs_embeds=vectors[None], max_new_tokens=5, do_sample=False)
    assert small.generate(vectors, max_tokens=5, temperature=0)[0].token_ids == expected[0].tolist()
    vectors[3, 0] += 0.01
    with pytest.raises(ValueError, match="position 3 that is not the embedding"):
        small.generate(vectors)


def test_layers_that_share_a_cache_are_in_one_stage(folder, model):
    with pytest.raises(ValueError, match=r"share a KV cache.*at most 3"):
        sw.LLM(folder, tp=1, pp=4)
    with sw.LLM(folder, tp=1, pp=3) as llm:
        check(llm, model, [LONG, PROMPT[:3]])


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("cache_split", ["heads", "positions"])
def test_8_bit_caches_move_between_layouts(folder, model, backend, cache_split):
    with sw.LLM(folder, tp=2, backend=backend, cache_split=cache_split, kv_dtype="int8") as llm:
        exact = logits_of(model, LONG)
        assert 0 < ((llm.logits(LONG) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05
        cache, [theirs] = llm.export_cache(LONG), llm.generate(LONG, max_tokens=4, temperature=0)
    with sw.LLM(folder, tp=1, kv_dtype="int8") as llm:
        assert llm.generate(llm.import_cache(cache), max_tokens=4, temperature=0)[0].token_ids == theirs.token_ids


@pytest.mark.exhaustive
def test_the_per_layer_table_is_split_and_quantized(tmp_path):
    model = tiny("gemma4_text", vocab_size=4000, vocab_size_per_layer_input=4000, hidden_size_per_layer_input=64)
    table = model.model.embed_tokens_per_layer.weight.nbytes
    with sw.LLM(saved(model, tmp_path), tp=2, quantize="int8") as llm:
        assert max(rank.weight_bytes for rank in llm.ranks) < table / 3
