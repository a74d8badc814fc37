"""What only Gemma 4 has: per-layer embeddings, shared caches, and two head sizes."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.backends.platform import StepLimits
from support import conformance
from support.adapters import trained
from support.conformance import LONG, check
from support.cuda import on_ranks
from support.eagle import Eagle3, fitted
from support.models import PROMPT, assert_close, assert_matches, greedy, logits_of, saved, tiny
from support.switches import GEMMA4_EXPERTS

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


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"tp": 3}, {"tp": 2, "expert_parallel": True}, {"tp": 1, "pp": 2}])
def test_experts_beside_the_mlp(options, tmp_path):
    model = tiny("gemma4_text", **GEMMA4_EXPERTS)
    with sw.LLM(saved(model, tmp_path / "given"), **options) as llm:
        conformance.check_mixed_batch(llm, model)
        llm.save(tmp_path / "saved")
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", experts_implementation="eager")
    assert_close(logits_of(reopened, PROMPT), logits_of(model, PROMPT))


@pytest.mark.exhaustive
def test_an_adapter_on_every_matrix(folder, model, tmp_path):
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and name != "lm_head"]
    adapted = trained(model, tmp_path, target_modules=linears)
    with sw.LLM(folder, tp=2, adapter=tmp_path) as llm:
        assert_matches(llm, adapted)


@pytest.mark.exhaustive
def test_an_eagle_head_gets_every_tokens_state_from_layers_that_share_a_cache(folder, model, tmp_path):
    continuation = greedy(model, PROMPT, 12)
    head = fitted(Eagle3(model, taps=(1, 3, 5)), PROMPT + continuation, len(PROMPT) - 1)
    with sw.LLM(
        folder, tp=2, draft=head.save(tmp_path, eagle_aux_hidden_state_layer_ids=[1, 3, 5]), draft_tokens=3
    ) as llm:
        [out] = llm.generate(PROMPT, max_tokens=12, temperature=0)
    assert out.token_ids == continuation
    assert out.accepted > 6


@pytest.mark.exhaustive
@pytest.mark.gpu
def test_cuda_with_a_step_that_has_no_outputs_and_with_padded_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 12)
    monkeypatch.setattr("shardwise.backends.cuda.platform._LIMITS", StepLimits(12, 12))
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny("gemma4_text", **GEMMA4_EXPERTS | layers | {"num_kv_shared_layers": 2})
    options = on_ranks(1) | {"draft": "ngram", "draft_tokens": {0: [1, 2]}}
    with sw.LLM(saved(model, tmp_path), **options) as llm:
        outs = check(llm, model, [[*PROMPT[:9], 1, 2, 3, 1, 2, 4, 1], [3]], 3, temperature=0, logit_bias={2: 50})
    assert outs[0].drafted
