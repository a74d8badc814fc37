"""Ids that the model has logits for, and its tokenizer no token."""

from types import SimpleNamespace

import pytest
import torch

import shardwise as sw
from shardwise.frontend.unused_ids import tokenless_ids
from support import tokenizers
from support.cuda import on_ranks
from support.models import assert_close, logits_of, saved, tiny
from support.xla import on_xla

pytestmark = pytest.mark.slow

TOKENS, ROWS, PROMPT = 261, 600, [0, 5, 9]


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    model, folder = tiny(vocab_size=ROWS, num_hidden_layers=1, eos_token_id=1), tmp_path_factory.mktemp("padded")
    model.lm_head.weight.data[TOKENS:] *= 10  # so that the padding always has the best logit
    tokenizers.byte_level().save_pretrained(folder)
    return model, saved(model, folder)


def test_gaps_count_too_but_not_an_end_token():
    tokenizer = SimpleNamespace(get_vocab=lambda: {"a": 0, "b": 2, "c": 3, "past the rows": 9})
    assert tokenless_ids(tokenizer, 7, [5]).tolist() == [1, 4, 6]


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 3},
        pytest.param(on_ranks(2), marks=pytest.mark.gpu),
        on_xla(2),
        pytest.param({"tp": 1, "backend": "reference", "draft": "ngram"}, marks=pytest.mark.exhaustive),
    ],
    ids=["cpu", "cuda", "xla", "reference"],
)
def test_they_are_never_sampled_and_keep_their_logits(options, padded):
    model, folder = padded
    logits = logits_of(model, PROMPT)[-1]
    best = logits[:TOKENS].topk(2).indices.tolist()
    assert logits.topk(2).indices.min() >= TOKENS
    settings = [{}, {"logit_bias": {ROWS - 1: 100}}, {"temperature": 50, "top_k": 2, "n": 4}, {"temperature": 1.5}]
    params = [sw.SamplingParams(max_tokens=1, seed=0, logprobs=0, **each) for each in settings]
    with sw.LLM(folder, **options) as llm:
        outs = llm.generate([PROMPT] * len(params), params)
    tokens = [out.token_ids[0] for out in outs]
    assert tokens[:2] == best[:1] * 2 and set(tokens[2:6]) == set(best) and tokens[6] < TOKENS
    assert_close(torch.tensor(outs[0].logprobs[0][best[0]]), logits.log_softmax(-1)[best[0]])


def test_beams_and_replicas_pass_them_over(padded):
    model, folder = padded
    barred = list(range(TOKENS, ROWS))
    expected = model.generate(torch.tensor([PROMPT]), num_beams=3, max_new_tokens=4, suppress_tokens=barred)
    with sw.LLM(folder, tp=1, dp=2) as llm:
        assert llm.generate(PROMPT, num_beams=3, max_tokens=4)[0].token_ids == expected[0, len(PROMPT) :].tolist()
        samples = llm.generate(PROMPT, temperature=1.5, n=16, max_tokens=8)
    assert max(token for out in samples for token in out.token_ids) < TOKENS
