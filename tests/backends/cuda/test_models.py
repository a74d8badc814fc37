"""Whole models on the cuda backend, through real ranks."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.backends.platform import StepLimits
from support.cuda import on_ranks
from support.cuda_decoding import OPTIONS, check_decoding
from support.models import PROMPT, SIZES, as_table, assert_close, greedy, logits_of, saved, tiny

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
SHORT = PROMPT[:10]  # the interpreter pays for each token
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "bloom": {"apply_residual_connection_post_layernorm": True},
}


def assert_matches(llm, model):
    """The whole distribution after each token of the prompt, and at a cached step."""
    [out] = llm.generate(SHORT, max_tokens=2, logprobs=101, prompt_logprobs=101)
    expected = logits_of(model, SHORT + out.token_ids)[:-1]
    assert out.token_ids == expected[-2:].argmax(-1).tolist()
    assert_close(as_table(out.prompt_logprobs[1:] + out.logprobs), expected.log_softmax(-1))


@pytest.mark.parametrize("family", SIZES)
@pytest.mark.sweep("^(gemma3_text|mixtral|bloom)$")
def test_family(family, tmp_path):
    model = tiny(family, **CHANGES.get(family, {}))
    with sw.LLM(saved(model, tmp_path), **on_ranks(2 if family in ("gpt2", "gpt_neox", "bloom", "opt") else 1)) as llm:
        assert_matches(llm, model)


@pytest.mark.parametrize(("family", "shares"), [("llama", [1, 1, 1]), ("mixtral", [1e-4, 1]), ("gptj", [1e-4, 1])])
@pytest.mark.sweep("mixtral")
def test_uneven_ranks_and_one_that_holds_nothing(family, shares, tmp_path):
    model = tiny(family, num_hidden_layers=1) if family != "gptj" else tiny(family, n_layer=1)
    with sw.LLM(saved(model, tmp_path), shares=shares, **on_ranks(len(shares))) as llm:
        assert_matches(llm, model)
        assert_close(llm.logits(SHORT[:3]), logits_of(model, SHORT[:3]))


def test_steps_queued_ahead_give_the_hosts_tokens_and_leave_a_true_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 12)  # so that a step has no outputs
    monkeypatch.setattr("shardwise.backends.cuda.platform._LIMITS", StepLimits(12, 12))
    model = tiny(num_hidden_layers=1, num_attention_heads=2)
    folder, prompts = saved(model, tmp_path), [PROMPT[:14], [3], [7, 8]]
    params = [
        sw.SamplingParams(max_tokens=5, repetition_penalty=1.5),
        sw.SamplingParams(max_tokens=4, temperature=1.0, min_p=0.2, seed=1),
        sw.SamplingParams(max_tokens=9, stop_token_ids=greedy(model, [7, 8], 2)[1:]),
    ]
    with sw.LLM(folder, tp=1, devices="cpu") as host, sw.LLM(folder, **on_ranks(2)) as llm:
        outs = llm.generate(prompts, params)
        assert outs == host.generate(prompts, params)
        again = [*prompts[0], *outs[0].token_ids]  # its first block was filled by a step that ran ahead
        [out] = llm.generate(again, max_tokens=1, logprobs=101)
        assert_close(as_table(out.logprobs), logits_of(model, again)[-1:].log_softmax(-1))
        filters = {"max_tokens": 1, "n": 3, "temperature": 2.0, "top_k": 9, "top_p": 0.5, "seed": 0}
        assert llm.generate([3], **filters) == host.generate([3], **filters)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.sweep("tree")
def test_drafts_and_windows_give_the_hosts_tokens(option, tmp_path):
    check_decoding(option, tmp_path, 5, **on_ranks(2 if option == "tree" else 1))


def test_hidden_states_are_the_hosts(llama_folder):
    with sw.LLM(llama_folder, tp=1, devices="cpu") as host, sw.LLM(llama_folder, **on_ranks(1)) as llm:
        assert_close(sw.debug.capture(llm, [5]), sw.debug.capture(host, [5]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_close_to_float32_as_transformers(dtype, tmp_path):
    folder = saved(tiny().to(dtype), tmp_path)
    exact, theirs = (
        logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=each), SHORT) for each in (torch.float32, dtype)
    )
    with sw.LLM(folder, **on_ranks(2)) as llm:
        assert 0 < (llm.logits(SHORT) - exact).abs().mean() <= 1.2 * (theirs - exact).abs().mean()


def test_quantized_weights_and_cache_run_and_are_saved(tmp_path):
    folder, options = saved(tiny(num_hidden_layers=1, tie_word_embeddings=True), tmp_path / "a"), {"kv_dtype": "int8"}
    with sw.LLM(folder, quantize="int4", **options, **on_ranks(2)) as llm:
        ours = llm.logits([5])
        llm.save(tmp_path / "b")
    with sw.LLM(tmp_path / "b", tp=1, devices="cpu", **options) as host:
        assert_close(ours, host.logits([5]))


def test_broken_logits_are_an_error(tmp_path):
    model = tiny(num_hidden_layers=1)
    model.lm_head.weight.data[100] = torch.nan
    with sw.LLM(saved(model, tmp_path), **on_ranks(2)) as llm, pytest.raises(sw.ShardwiseError, match="NaN"):
        llm.generate([1], max_tokens=3)
