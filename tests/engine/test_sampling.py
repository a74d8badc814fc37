import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import shardwise as sw
from shardwise.engine.sampling.noise import gumbel
from support.models import PROMPT, assert_matches, edit_json, greedy, logits_of, saved, tiny

pytestmark = pytest.mark.slow

FILTERS = [
    {},
    {"top_k": 5},
    {"top_k": 900},
    {"top_p": 0.05},
    {"top_p": 0.95},  # more tokens than the ranks first offer
    {"min_p": 0.3},
    {"top_k": 300, "top_p": 0.6, "min_p": 0.1},
]


def filtered(logits, temperature, top_k=None, top_p=None, min_p=None):
    scores = logits[None].double() / temperature
    for warper, value in [(TopKLogitsWarper, top_k), (TopPLogitsWarper, top_p), (MinPLogitsWarper, min_p)]:
        scores = warper(value)(None, scores) if value else scores
    return scores[0]


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_samples_are_the_noisy_best_of_what_transformers_filters_leave(tp, tmp_path):
    model = tiny(vocab_size=2003)
    logits = logits_of(model, PROMPT)[-1]
    with sw.LLM(saved(model, tmp_path), tp=tp) as llm:
        params = [sw.SamplingParams(max_tokens=1, temperature=0.8, seed=7, n=100, **each) for each in FILTERS]
        for out in llm.generate([PROMPT] * len(FILTERS), params):
            scores = filtered(logits, 0.8, **FILTERS[out.prompt_index]).numpy()
            assert out.token_ids == [np.argmax(scores + gumbel(7, out.index, len(PROMPT), np.arange(2003)))]


@pytest.mark.parametrize("varied", ["seed", "index", "position"])
def test_the_noise_samples_the_distribution(varied):
    probabilities, draws = np.linspace(1, 5, 50) / 150, 20_000
    fixed = {"seed": 1, "index": 0, "position": 9, "token_ids": np.arange(50)}
    picks = [np.argmax(np.log(probabilities) + gumbel(**fixed | {varied: value})) for value in range(draws)]
    chi_squared = ((np.bincount(picks) - draws * probabilities) ** 2 / (draws * probabilities)).sum()
    assert 20 < chi_squared < 90  # 49 degrees of freedom


def test_a_seed_gives_the_same_tokens_on_any_layout(llm, llama_folder):
    options = {"temperature": 1.5, "top_p": 0.9, "stop_token_ids": list(range(20)), "max_tokens": 40}
    expected = [llm.generate(PROMPT, seed=seed, **options)[0].token_ids for seed in range(50)]
    assert len(set(map(tuple, expected))) > 30
    assert all(tokens[-1] < 20 <= min(tokens[:-1], default=20) for tokens in expected if len(tokens) < 40)
    for layout in [{"tp": 1}, {"tp": 3}, {"tp": 2, "backend": "reference"}]:
        with sw.LLM(llama_folder, **layout) as other:
            outs = other.generate([PROMPT] * 50, [sw.SamplingParams(seed=seed) for seed in range(50)], **options)
        assert [out.token_ids for out in outs] == expected


def test_without_a_seed_every_prompt_gets_its_own(llm):
    outs = [out for _ in range(2) for out in llm.generate([PROMPT] * 2, temperature=1, max_tokens=12)]
    assert len({tuple(out.token_ids) for out in outs}) == 4


def test_repetition_penalty_is_transformers(llama, llm):
    theirs = llama.generate(torch.tensor([PROMPT[1:]]), max_new_tokens=40, repetition_penalty=1.7)[0, 20:].tolist()
    assert llm.generate(PROMPT[1:], max_tokens=40, repetition_penalty=1.7)[0].token_ids == theirs
    assert theirs != greedy(llama, PROMPT[1:], 40)


def test_bias_and_penalties_on_the_output_leave_logprobs_raw(llama, llm):
    bias = {3: 3.0, 99: 2.5, greedy(llama, PROMPT, 1)[0]: -math.inf}
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": bias, "logprobs": 2}
    [out] = llm.generate(PROMPT, max_tokens=30, **options)
    for step, logits in enumerate(logits_of(llama, PROMPT + out.token_ids[:-1])[len(PROMPT) - 1 :]):
        raw, token = logits.log_softmax(-1), out.token_ids[step]
        listed = {each: raw[each].item() for each in [token, *raw.topk(2).indices.tolist()]}
        assert out.logprobs[step] == pytest.approx(listed, abs=1e-4)
        for each, count in Counter(out.token_ids[:step]).items():
            logits[each] -= 0.7 + 0.4 * count
        for each, amount in bias.items():
            logits[each] += amount
        assert token == logits.argmax()


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_several_eos_ids_from_either_file(llama, llama_folder, tmp_path, file):
    plain = greedy(llama, PROMPT, 16)
    step = next(index for index in range(3, 16) if plain[index] not in plain[:index])
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    edit_json(folder / file, eos_token_id=[min(set(range(101)) - set(plain)), plain[step]])
    with sw.LLM(folder, tp=2) as llm:
        [stopped], [ignored] = (llm.generate(PROMPT, max_tokens=16, ignore_eos=each) for each in (False, True))
        assert (stopped.token_ids, stopped.finish_reason) == (plain[: step + 1], "stop")
        assert (ignored.token_ids, ignored.finish_reason) == (plain, "length")
        [held] = llm.generate(PROMPT, min_tokens=9, logit_bias={plain[step]: 100})
        assert held.token_ids.index(plain[step]) == 9


def test_defaults_come_from_the_generation_config(llama_folder, llm, tmp_path, caplog):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", temperature=0.7, top_p=0.8, typical_p=0.5)
    common = {"max_tokens": 20, "seed": 1}
    with sw.LLM(folder) as plain:
        assert plain.generate(PROMPT, **common) == llm.generate(PROMPT, temperature=0, **common)
        assert plain.generate(PROMPT, temperature=2, **common) == llm.generate(
            PROMPT, temperature=2, top_p=0.8, **common
        )
    assert "typical_p" in caplog.text
    edit_json(folder / "generation_config.json", do_sample=True)
    with sw.LLM(folder) as sampling:
        assert sampling.generate(PROMPT, **common) == llm.generate(PROMPT, temperature=0.7, top_p=0.8, **common)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_p": 0.5}, {"temperature": 1, "top_k": 3, "logprobs": 1}]
)
def test_logits_that_are_not_numbers_fail_that_request_alone(options, tmp_path):
    model = tiny()
    model.model.embed_tokens.weight.data[99] = math.nan
    with sw.LLM(saved(model, tmp_path), tp=2) as llm:
        with pytest.raises(sw.ShardwiseError, match="NaN"):
            llm.generate([5] * 10 + [99], **options)
        assert_matches(llm, model, PROMPT[:3], new_tokens=4)  # in the block that held the NaN
