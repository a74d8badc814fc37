"""A draft changes no output, through real ranks."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.models import PROMPT, as_table, assert_close, greedy, saved, tiny

pytestmark = pytest.mark.slow

TREE = {"0": [1, 2], "1": [3, 4], "2": [5], "3": [6]}
PROMPTS = ["one two one two one two one", "a", "The quick brown fox. " * 4, "xyzxyzxyz"]
MIXED = [
    sw.SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=2),
    sw.SamplingParams(max_tokens=30, temperature=0.3, top_p=0.9, seed=1, n=2, prompt_logprobs=1),
    sw.SamplingParams(max_tokens=30, temperature=0, repetition_penalty=1.2, frequency_penalty=0.1, min_tokens=9),
    sw.SamplingParams(max_tokens=40, temperature=0.2, seed=2, regex="(ab[cd]){3,20}", presence_penalty=0.3),
]


@pytest.fixture(scope="module")
def similar_folder(text_folder, tmp_path_factory):
    """Like the model, so that some of its draft tokens are right."""
    model, generator = AutoModelForCausalLM.from_pretrained(text_folder), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.006 * torch.randn(parameter.shape, generator=generator)
    return saved(model, tmp_path_factory.mktemp("similar"))


@pytest.mark.parametrize(
    ("kind", "tp", "shape", "backend"),
    [
        ("ngram", 1, TREE, "cpu"),
        ("ngram", 2, None, "cpu"),
        ("ngram", 3, 3, "cpu"),
        ("model", 1, TREE, "reference"),
        ("model", 2, TREE, "cpu"),
        ("model", 3, 4, "cpu"),
    ],
)
@pytest.mark.sweep("-2-|ngram-1")
def test_a_mixed_batch_is_unchanged_under_preemption(kind, tp, shape, backend, text_folder, text_llm, similar_folder):
    expected = text_llm.generate(PROMPTS, MIXED)
    with_stop = replace(MIXED[3], stop=expected[4].text[:8])
    [plain] = text_llm.generate(PROMPTS[3], with_stop)
    options = {"draft": similar_folder if kind == "model" else kind, "draft_tokens": shape, "backend": backend}
    with sw.LLM(text_folder, tp=tp, kv_cache_tokens=144, **options) as llm:
        together = llm.generate(PROMPTS, MIXED)
        alone = [each for prompt, params in zip(PROMPTS, MIXED, strict=True) for each in llm.generate(prompt, params)]
        pieces = list(llm.stream(PROMPTS[3], MIXED[3]))
        [stopped] = llm.generate(PROMPTS[3], with_stop)
    for results in (together, alone):
        assert [(each.text, each.token_ids, each.finish_reason) for each in results] == [
            (each.text, each.token_ids, each.finish_reason) for each in expected
        ]
        assert 0 < sum(each.accepted for each in results) < sum(each.drafted for each in results)
    assert_close(alone[0].logprobs, expected[0].logprobs)
    assert [each.token_ids for each in pieces] == [[token] for token in expected[4].token_ids]
    assert sum(each.accepted for each in pieces) > 0
    assert (stopped.text, stopped.token_ids) == (plain.text, plain.token_ids)


def test_a_stop_among_accepted_draft_tokens(llama, llama_folder):
    prompt = next(PROMPT[:n] for n in range(3, 20) if len(set(greedy(llama, PROMPT[:n], 3))) == 3)
    tokens = greedy(llama, prompt, 40)
    with sw.LLM(llama_folder, tp=2, draft=llama_folder, draft_tokens=5) as llm:
        [stopped] = llm.generate(prompt, max_tokens=5, stop_token_ids=[tokens[2]])
        [whole] = llm.generate(prompt, max_tokens=40)
        [sampled] = llm.generate(prompt, max_tokens=40, temperature=1, top_k=20, repetition_penalty=1.5, seed=0)
    assert (stopped.token_ids, stopped.finish_reason, stopped.accepted) == (tokens[:3], "stop", 2)
    assert whole.token_ids == tokens
    # It shares the model's noise and penalties, so its samples are right too.
    assert whole.accepted == whole.drafted > 24 < sampled.accepted == sampled.drafted


def test_a_draft_of_another_family_with_a_shorter_vocabulary(tmp_path):
    model = tiny("bloom", vocab_size=128)  # ALiBi, which a tree's positions must follow
    draft = saved(tiny("gpt2", vocab_size=120), tmp_path / "draft")
    with sw.LLM(saved(model, tmp_path / "model"), tp=2, draft=draft, draft_tokens=TREE) as llm:
        [out] = llm.generate([*PROMPT, 127], max_tokens=24)
    assert out.token_ids == greedy(model, [*PROMPT, 127], 24)
    assert out.drafted > 0


def test_no_guess_crosses_to_the_long_rotation(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2, 4, 8], "rope_type": "longrope", "rope_theta": 1e4}
    folder = saved(tiny("phi3", original_max_position_embeddings=32, rope_parameters=factors), tmp_path)
    results = []
    for options in ({}, {"draft": folder, "draft_tokens": 7}):
        with sw.LLM(folder, tp=1, **options) as llm:
            results += llm.generate(PROMPT, max_tokens=30, logprobs=101)
    assert_close(*(as_table(each.logprobs) for each in results))
    assert results[1].accepted > 10
