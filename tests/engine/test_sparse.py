"""Sparse attention equals transformers under a dense mask of the pattern."""

import random

import pytest
import torch

import shardwise as sw
from support.models import as_table, assert_close, saved, tiny

PROMPT = random.Random(0).choices(range(101), k=150)


def sees(pattern, query, key):
    """As docs/guides/speculative-decoding.md defines it."""
    if "window" in pattern:
        return query - key < pattern["window"] or key < pattern.get("global_tokens", 0)
    block, other = query // pattern["block_size"], key // pattern["block_size"]
    between = range(pattern.get("global_blocks", 0), block + 1 - pattern["local_blocks"])
    count = min(pattern.get("random_blocks", 0), len(between))
    return other not in between or other in random.Random(f"{pattern.get('seed', 0)} {block}").sample(between, count)


@torch.no_grad()
def masked_logits(model, pattern, ids):
    is_seen = torch.tensor([[k <= q and sees(pattern, q, k) for k in range(len(ids))] for q in range(len(ids))])
    return model(torch.tensor([ids]), attention_mask=torch.where(is_seen, 0, -torch.inf)[None, None]).logits[0]


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        # The cache is smaller than a prompt, so blocks behind the window must be freed.
        ({"window": 21, "global_tokens": 3}, {"tp": 2, "kv_cache_tokens": 80, "draft": "ngram"}),
        ({"window": 16}, {"tp": 1, "kv_cache_tokens": 48, "backend": "reference"}),
        ({"block_size": 16, "local_blocks": 2, "global_blocks": 1}, {"tp": 1, "kv_cache_tokens": 96}),
        ({"block_size": 7, "local_blocks": 2, "global_blocks": 1, "random_blocks": 3, "seed": 5}, {"tp": 3}),
    ],
)
def test_a_pattern(pattern, options, llama, llama_folder):
    prompts = [PROMPT, PROMPT[:100], PROMPT[:5]]
    with sw.LLM(llama_folder, attention=pattern, **options) as llm:
        assert_close(llm.logits(PROMPT), masked_logits(llama, pattern, PROMPT))
        results = llm.generate(prompts, max_tokens=40, logprobs=101)
    for prompt, out in zip(prompts, results, strict=True):
        expected = masked_logits(llama, pattern, prompt + out.token_ids)[len(prompt) - 1 : -1]
        assert_close(as_table(out.logprobs), expected.log_softmax(-1))


def test_blocks_behind_a_models_own_window_are_freed(tmp_path):
    model = tiny("mistral", sliding_window=8)
    with sw.LLM(saved(model, tmp_path), tp=2, kv_cache_tokens=48) as llm:
        [out] = llm.generate(PROMPT, max_tokens=20, logprobs=101)
    expected = masked_logits(model, {"window": 8}, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1]
    assert_close(as_table(out.logprobs), expected.log_softmax(-1))
