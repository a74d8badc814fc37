"""Drafts and windows on the cuda backend, against the reference backend with no draft."""

import shardwise as sw
from support.models import PROMPT, as_table, assert_close, saved, tiny

OPTIONS = ["ngram", "tree", "window"]


def check_decoding(option, folder, tokens, **ranks):
    model = saved(tiny(num_hidden_layers=1, num_attention_heads=2), folder)
    sampled = sw.SamplingParams(max_tokens=tokens, temperature=0.7, seed=1, repetition_penalty=1.5, logprobs=101)
    # Its bias makes it repeat itself, which gives the n-grams something to find.
    looping = sw.SamplingParams(max_tokens=tokens, temperature=0, logit_bias={5: 50}, frequency_penalty=0.1)
    prompts, params, common, draft = {
        "ngram": ([[5, 5, 5, 5]], [looping], {}, {"draft": "ngram", "draft_tokens": 2}),
        "tree": ([PROMPT[:3]], [sampled], {}, {"draft": model, "draft_tokens": {0: [1, 2], 1: [3], 2: [4]}}),
        "window": ([(PROMPT * 2)[:35]], [sampled], {"attention": {"window": 3, "global_tokens": 1}}, {}),
    }[option]
    on_host = {"tp": 1, "devices": "cpu", "backend": "reference"}
    with sw.LLM(model, **common, **on_host) as host, sw.LLM(model, **common, **draft, **ranks) as llm:
        [ours], [theirs] = llm.generate(prompts, params), host.generate(prompts, params)
    assert ours.token_ids == theirs.token_ids
    assert (ours.accepted > 0) == bool(draft)
    if theirs.logprobs:
        assert_close(as_table(ours.logprobs), as_table(theirs.logprobs), 1e-3)
