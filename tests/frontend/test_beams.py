import asyncio
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.frontend import beam_search
from shardwise.frontend.generation_config import GenerationDefaults
from shardwise.frontend.llm import engine_of
from support.models import PROMPT, assert_close, logits_of

PROMPTS = [PROMPT, PROMPT[3:8], PROMPT[:15]]
STOPS = list(range(3, 101, 9))


def expected(model, prompt, max_tokens, n=1, stop_token_ids=None, min_tokens=None, logit_bias=None, **options):
    ids = torch.tensor([prompt])
    found = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        min_new_tokens=min_tokens,
        num_return_sequences=n,
        eos_token_id=stop_token_ids,
        pad_token_id=1,
        sequence_bias=logit_bias and {(token,): bias for token, bias in logit_bias.items()},
        return_dict_in_generate=True,
        **options,
    )
    rows = zip(found.sequences[:, len(prompt) :], found.beam_indices, strict=True)
    return [tokens[indices >= 0].tolist() for tokens, indices in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"stop_token_ids": None},
        {"early_stopping": True},
        {"early_stopping": False},
        {"early_stopping": "never"},
        {"early_stopping": "never", "length_penalty": -0.5},
        {"length_penalty": 2.0, "n": 2},
        {"length_penalty": 0.0, "min_tokens": 5},
        {"repetition_penalty": 1.4, "logit_bias": {5: 1.5, 12: 6.0}, "min_tokens": 3},
        {"num_beams": 24},
    ],
    ids=str,
)
def test_equals_transformers(llm, llama, options):
    options = {"num_beams": 3, "n": 3, "max_tokens": 14, "stop_token_ids": STOPS} | options
    outs = llm.generate(PROMPTS, **options)
    assert [out.token_ids for out in outs] == [ids for each in PROMPTS for ids in expected(llama, each, **options)]
    assert [(out.prompt_index, out.index) for out in outs] == [(i, j) for i in range(3) for j in range(options["n"])]
    for out in outs:
        assert out.finish_reason == ("stop" if out.token_ids[-1] in (options["stop_token_ids"] or ()) else "length")


@pytest.mark.parametrize("penalty", [1, 1.3])
def test_logprobs_beside_a_plain_request(llm, llama, penalty):
    params = [sw.SamplingParams(num_beams=3, logprobs=2, repetition_penalty=penalty), sw.SamplingParams()]
    out, plain = llm.generate([PROMPT, PROMPT], params, max_tokens=6)
    assert plain.token_ids == llm.generate(PROMPT, max_tokens=6)[0].token_ids
    rows = logits_of(llama, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1].log_softmax(-1)
    for token, entry, row in zip(out.token_ids, out.logprobs, rows, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        assert_close(torch.tensor(list(entry.values())), row[list(entry)])


def test_stop_strings(text_llm, text_folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(text_folder), text_llm.tokenizer
    letters = dict.fromkeys(tokenizer.convert_tokens_to_ids(list("abc")), 4.0)
    options = {"num_beams": 4, "n": 4, "max_tokens": 8, "logit_bias": letters, "stop_token_ids": [1]}
    options["length_penalty"] = 0.0  # or the longest would win
    outs = text_llm.generate("Hi!", stop=["ab", "cc"], **options)
    wanted = expected(model, outs[0].prompt_token_ids, stop_strings=["ab", "cc"], tokenizer=tokenizer, **options)
    assert [out.token_ids for out in outs] == wanted
    assert "stop" in [out.finish_reason for out in outs]
    for out in outs:
        whole = tokenizer.decode(out.token_ids)
        assert out.text == (whole[:-2] if out.finish_reason == "stop" else whole)


def test_cancelling_ends_the_rounds(llm):
    async def run():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.agenerate(PROMPTS, num_beams=8), 0.1)
        assert not any(engine_of(llm).client._mailboxes)
        return await llm.agenerate(PROMPT, num_beams=2, max_tokens=4)

    assert asyncio.run(run()) == llm.generate(PROMPT, num_beams=2, max_tokens=4)


def test_many_stop_ids_make_few_candidates(llm):
    with mock.patch.object(beam_search, "_Candidate", wraps=beam_search._Candidate) as made:
        llm.generate(PROMPT, num_beams=4, max_tokens=3, stop_token_ids=range(30))
    assert made.call_count < 101  # fewer than one beam has


def test_the_models_defaults(caplog):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0, "early_stopping": True}
    defaults = GenerationDefaults.from_generation_config(settings | {"renormalize_logits": True}, [])
    assert "renormalize_logits" in caplog.text
    given = sw.SamplingParams(num_beams=2, early_stopping=False)
    assert defaults.for_beams(given) == sw.SamplingParams(num_beams=2, early_stopping=False, length_penalty=2.0)


def test_refusals(llm):
    wrong = {"temperature": 0.5, "top_k": 5, "regex": "a", "prompt_logprobs": 0, "frequency_penalty": 1, "n": 3}
    for name, value in (wrong | {"early_stopping": 1, "num_beams": 257, "length_penalty": 11}).items():
        with pytest.raises(ValueError, match=f"^{name} "):
            llm.generate(PROMPT, **{"num_beams": 2, name: value})
    with pytest.raises(ValueError, match="length_penalty is an option of beam search"):
        llm.generate(PROMPT, length_penalty=2)
    with pytest.raises(ValueError, match="stream cannot be used here: num_beams"):
        llm.stream(PROMPT, num_beams=2)
    with pytest.raises(ValueError, match="found only 1"):
        llm.generate(PROMPT, num_beams=2, n=2, max_tokens=2, logit_bias=dict.fromkeys(range(100), -float("inf")))


def test_other_families_are_refused(llm, monkeypatch):
    monkeypatch.setattr(engine_of(llm), "prompts", replace(engine_of(llm).prompts, embedding_width=None))
    for call in (partial(llm.generate, torch.ones(2, 64)), llm.as_transformers):
        with pytest.raises(ValueError, match="an optimized model family"):
            call()
