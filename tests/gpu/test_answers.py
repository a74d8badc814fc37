"""The fast decoder on real GPUs, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.frontend.llm import engine_of
from support.cuda_decoding import OPTIONS, check_decoding
from support.models import PROMPT, as_table, assert_close, logits_of, saved, tiny

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("_no_fall_back")]
SMALL_CACHE = {"kv_cache_tokens": 4096}  # leaves the card to tests that run at the same time


def test_float32_is_within_1e_3_of_transformers(llama, llama_folder, devices):
    with sw.LLM(llama_folder, devices=devices, **SMALL_CACHE) as llm:
        route = engine_of(llm).client.setups[0].route
        assert engine_of(llm).info.backend == "cuda"
        assert_close(llm.logits(PROMPT), logits_of(llama, PROMPT), 1e-3)
        prompts = [PROMPT, PROMPT[:3], PROMPT * 9]
        plain = llm.generate(prompts, max_tokens=24, temperature=0)
        many = llm.generate(prompts * 15, max_tokens=24, temperature=0)
        detailed = llm.generate(prompts, max_tokens=24, temperature=0, logprobs=llama.config.vocab_size)
    for prompt, out, with_logprobs in zip(prompts, plain, detailed, strict=True):
        expected = logits_of(llama, prompt + out.token_ids)[len(prompt) - 1 : -1]
        assert out.token_ids == with_logprobs.token_ids == expected.argmax(-1).tolist()
        assert_close(as_table(with_logprobs.logprobs), expected.log_softmax(-1), 1e-3)
    assert [out.token_ids for out in many] == [out.token_ids for out in plain] * 15
    if len(devices) > 1 and route.way == "host":
        (pytest.fail if len(set(devices)) > 1 else pytest.xfail)("The answers are right, but no sum ran in a graph.")


@pytest.mark.parametrize("ranks", [1, 2])
def test_bfloat16_is_as_near_to_float32_as_in_transformers(tmp_path, ranks):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 1000}
    model, prompt = tiny(**sizes).bfloat16(), PROMPT * 4
    with sw.LLM(saved(model, tmp_path), devices=["cuda:0"] * ranks, **SMALL_CACHE) as llm:
        prefilled = llm.logits(prompt).log_softmax(-1)
        [out] = llm.generate(prompt, max_tokens=48, temperature=0, logprobs=1000)
    ids = prompt + out.token_ids
    # Loaded anew, since .bfloat16() also rounds the rotary frequencies.
    wide, model = (AutoModelForCausalLM.from_pretrained(tmp_path, dtype=each) for each in ("float32", "bfloat16"))
    exact = logits_of(wide, ids).log_softmax(-1)
    with torch.no_grad():
        theirs = model.to("cuda:0")(torch.tensor([ids], device="cuda:0")).logits[0].float().cpu().log_softmax(-1)
    for ours, rows in [(prefilled, slice(len(prompt))), (as_table(out.logprobs), slice(len(prompt) - 1, -1))]:
        assert (ours - exact[rows]).norm() <= 1.5 * (theirs[rows] - exact[rows]).norm()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("option", OPTIONS)
def test_drafts_and_windows_give_the_hosts_tokens(option, ranks, tmp_path):
    check_decoding(option, tmp_path, 60, devices=["cuda:0"] * ranks, **SMALL_CACHE)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_recurrent_layers_verify_drafts(family, tmp_path):
    model = tiny(family)
    folder = saved(model, tmp_path)
    with sw.LLM(folder, devices="cuda", draft=folder, draft_tokens={0: [1, 2], 1: [3]}, **SMALL_CACHE) as llm:
        [out] = llm.generate(PROMPT, max_tokens=24, ignore_eos=True, logprobs=model.config.vocab_size)
    expected = logits_of(model, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1]
    assert out.accepted > 0
    assert_close(as_table(out.logprobs), expected.log_softmax(-1), 1e-3)


def test_a_gpu_is_the_default_and_the_host_can_sum(llama, llama_folder):
    with sw.LLM(llama_folder, tp=2, all_reduce="host", **SMALL_CACHE) as llm:
        assert all(rank.device.startswith("cuda") for rank in llm.ranks)
        assert_close(llm.logits(PROMPT), logits_of(llama, PROMPT), 1e-3)
