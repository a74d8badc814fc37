"""One model on three XLA host devices, beside the cpu backend."""

import math
import random

import pytest
import torch

import shardwise as sw
from support.models import PROMPT, assert_close, logits_of
from support.xla import on_xla

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def xla(llama_folder):
    with sw.LLM(llama_folder, **on_xla(3)) as running:
        yield running


def test_one_process_drives_every_device(xla, llama):
    assert [rank.device for rank in xla.ranks] == ["xla:0", "xla:1", "xla:2"]
    assert len({rank.pid for rank in xla.ranks}) == 1
    assert all(0.33 < rank.weight_bytes / (4 * llama.num_parameters()) < 0.42 for rank in xla.ranks)


def test_steps_that_run_ahead_sample_the_hosts_tokens_while_the_cache_overflows(xla, llm):
    generator = random.Random(0)
    choices = {
        "temperature": [0, 0.7, 3.0],
        "top_k": [0, 0, 1, 7],
        "top_p": [1, 1, 0.3, 0.9],
        "min_p": [0, 0, 0.4],
        "repetition_penalty": [1, 1, 2.0],
        "presence_penalty": [0, 0, 0.5],
        "frequency_penalty": [0, 0, 0.3],
        "logit_bias": [{}, {}, {100: 2.0, 34: -math.inf}],
        "stop_token_ids": [[], list(range(5, 101, 9))],
        "min_tokens": [0, 3],
        "max_tokens": range(3, 24),
        "seed": range(1000),
    }
    params = [sw.SamplingParams(**{name: generator.choice(each) for name, each in choices.items()}) for _ in range(60)]
    prompts = [
        PROMPT[: generator.randrange(21)] + generator.choices(range(101), k=generator.randint(1, 19)) for _ in params
    ]
    assert xla.generate(prompts, params) == llm.generate(prompts, params)
    plain = {"temperature": 5.0, "seed": 1, "n": 10, "max_tokens": 60}
    samples = xla.generate([3], **plain)
    assert samples == llm.generate([3], **plain)
    assert {token for out in samples for token in out.token_ids} <= set(range(101))


def test_beams_copy_their_blocks(xla, llm):
    ours, theirs = (each.generate(PROMPT, num_beams=3, n=3, max_tokens=14) for each in (xla, llm))
    assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]


def test_embeddings_scores_and_hidden_states(xla, llm, llama):
    assert_close(xla.logits(llama.get_input_embeddings()(torch.tensor(PROMPT)).detach()), logits_of(llama, PROMPT))
    ours, theirs = (
        each.generate(PROMPT[::-1], max_tokens=1, prompt_logprobs=3)[0].prompt_logprobs for each in (xla, llm)
    )
    assert [list(each) for each in ours[1:]] == [list(each) for each in theirs[1:]]
    assert_close(ours[1:], theirs[1:])
    assert_close(sw.debug.capture(xla, PROMPT), sw.debug.capture(llm, PROMPT))


def test_a_cache_moves_both_ways(xla, llm, llama):
    for source, target, prompt in [(xla, llm, [71, *PROMPT, *PROMPT]), (llm, xla, [72, *PROMPT, *PROMPT])]:
        assert target.import_cache(source.export_cache(prompt)) == prompt
        [out] = target.generate(prompt, max_tokens=1, logprobs=101)
        assert_close(
            torch.tensor([out.logprobs[0][token] for token in range(101)]), logits_of(llama, prompt)[-1].log_softmax(-1)
        )
