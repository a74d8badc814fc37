"""Batches, chunks, reuse and preemption change no answer."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwise as sw
from shardwise.frontend.llm import engine_of
from support.models import PROMPT, as_table, assert_close, assert_matches, greedy, logits_of
from support.processes import eventually

pytestmark = pytest.mark.slow


def random_prompts(count, longest):
    generator = random.Random(0)
    return [PROMPT[:index] + generator.choices(range(101), k=generator.randint(1, longest)) for index in range(count)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_full_cache_preempts_and_resumes(llama, llama_folder, llm, backend):
    prompts = random_prompts(12, 20)
    sampled = {"max_tokens": 30, "temperature": 1, "seed": 3, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    with sw.LLM(llama_folder, tp=2, kv_cache_tokens=96, backend=backend) as small:
        assert [out.token_ids for out in small.generate(prompts, max_tokens=30)] == [
            greedy(llama, p, 30) for p in prompts
        ]
        assert small.generate(prompts, **sampled) == llm.generate(prompts, **sampled)


def test_a_request_that_can_never_fit_is_refused_at_once(llama, llama_folder, caplog):
    with sw.LLM(llama_folder, tp=2, kv_cache_tokens=64) as small:
        assert "max_context is 64" in caplog.text
        with pytest.raises(sw.ShardwiseError, match="100 tokens"):
            small.generate([1] * 100)
        assert_matches(small, llama, PROMPT[:5])
        [out] = small.generate(PROMPT, max_tokens=1000)  # needs every block
        assert (len(out.token_ids), out.finish_reason) == (64 - len(PROMPT), "length")


def test_prompts_longer_than_a_step_and_scored_after_reuse(llama, llm):
    prompt = random.Random(1).choices(range(101), k=700)
    assert_matches(llm, llama, prompt)
    expected = logits_of(llama, prompt).log_softmax(-1)[:-1]
    for out in llm.generate([prompt, prompt], max_tokens=2, prompt_logprobs=101):
        assert out.prompt_logprobs[0] is None
        assert [next(iter(entry)) for entry in out.prompt_logprobs[1:]] == prompt[1:]
        assert_close(as_table(out.prompt_logprobs[1:]), expected)


def test_more_requests_than_a_step_holds_come_back_in_order(llm):
    prompts = [[index % 101, index // 101] for index in range(200)]
    outs = llm.generate(prompts, n=2, max_tokens=3, temperature=1, seed=1)
    assert [(out.prompt_index, out.index) for out in outs] == [(p, i) for p in range(200) for i in range(2)]
    for index in (0, 150, 199):
        alone = llm.generate(prompts[index], n=2, max_tokens=3, temperature=1, seed=1)
        assert [out.token_ids for out in alone] == [out.token_ids for out in outs[2 * index : 2 * index + 2]]


def test_threads_get_their_own_answers_while_others_send_bad_requests(llama, llm):
    prompts = random_prompts(16, 60)

    def call(prompt):
        with pytest.raises(ValueError, match="999"):
            llm.generate([prompt, [999]])
        assert_close(llm.logits(prompt), logits_of(llama, prompt))
        return [token for piece in llm.stream(prompt, max_tokens=12) for token in piece.token_ids]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, prompts)) == [greedy(llama, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize("layout", [{"tp": 1}, pytest.param({"tp": 1, "pp": 2, "dp": 2}, marks=pytest.mark.exhaustive)])
def test_an_unread_stream_waits_and_loses_nothing_even_if_its_cache_is_taken(layout, endless_folder, monkeypatch):
    monkeypatch.setattr("shardwise.frontend.backpressure.MOST_UNREAD", 16)
    options = {"n": 2, "max_tokens": 500, "temperature": 1, "seed": 0, "ignore_eos": True}
    with (
        sw.LLM(endless_folder, kv_cache_tokens=1024, timeout=1, **layout) as llm,
        llm.stream(PROMPT, **options) as stream,
    ):
        assert eventually(lambda: stream._throttle.is_paused)
        time.sleep(1.6)  # ranks that wait for a reader are not stuck
        assert engine_of(llm).client.latest_load.running == 2
        llm.generate([[1] * 1020, [2] * 1020], max_tokens=1)
        pieces, expected = list(stream), llm.generate(PROMPT, **options)
    for out in expected:
        assert [token for each in pieces if each.index == out.index for token in each.token_ids] == out.token_ids


def test_a_call_joins_the_batch_of_one_that_is_running(llama, endless_folder):
    with sw.LLM(endless_folder, tp=2) as llm, llm.stream(PROMPT) as endless:
        next(endless)
        assert_matches(llm, llama)
        assert next(endless).finish_reason is None
