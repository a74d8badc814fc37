"""Tokens that a generation config bans or biases."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import shardwise as sw
from shardwise.frontend.generation_config import GenerationDefaults
from shardwise.frontend.inputs.prompts import PromptReader
from shardwise.protocol.token_rules import TokenRules
from support import tokenizers
from support.cuda import on_ranks
from support.models import PROMPT, edit_json
from support.xla import on_xla

NEW, REPEATING = 8, PROMPT[:6] * 3


def generated(model, prompt, settings, **more):
    return model.generate(torch.tensor([prompt]), max_new_tokens=NEW, **settings, **more)[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def ruled(llama, llama_folder, tmp_path_factory):
    """Each setting changes the text that those before it give."""
    settings = {"eos_token_id": 100, "sequence_bias": [[[5], 4.0], [[5, 9], 30.0], [[9, 5], 30.0]]}
    for change in (
        lambda text: {"no_repeat_ngram_size": 3},
        lambda text: {"begin_suppress_tokens": text[:1]},
        lambda text: {"suppress_tokens": [next(each for each in text if each not in (5, 9))]},
        lambda text: {"bad_words_ids": [text[3:6], [100]]},
    ):
        settings |= change(before := generated(llama, REPEATING, settings))
        assert generated(llama, REPEATING, settings) != before
    folder = shutil.copytree(llama_folder, tmp_path_factory.mktemp("ruled") / "model")
    edit_json(folder / "generation_config.json", **settings)
    return folder, settings


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "draft": "ngram"},
        pytest.param(on_ranks(2), marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
        pytest.param(on_xla(2), marks=pytest.mark.exhaustive),
    ],
    ids=["cpu", "cuda", "xla"],
)
def test_they_give_the_text_of_transformers(options, llama, ruled):
    folder, settings = ruled
    with sw.LLM(folder, **options) as llm:
        for more in ({}, {"no_repeat_ngram_size": 0}, {"no_repeat_ngram_size": 1}, {"num_beams": 2}):
            outs = llm.generate([REPEATING, PROMPT], max_tokens=NEW, **more)
            assert [out.token_ids for out in outs] == [
                generated(llama, p, settings | more) for p in (REPEATING, PROMPT)
            ]


@pytest.mark.parametrize("more", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_bad_words_give_the_text_of_transformers(more, text_llm, text_folder):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(text_folder), text_llm.tokenizer
    letters = {tokenizer.convert_tokens_to_ids(each): 20.0 for each in "abcd"}  # so that the text has words
    settings = {"sequence_bias": [[[token], bias] for token, bias in letters.items()], **more}
    prompt, words, texts = tokenizer.encode("Go:"), [], []
    for length in (2, 1, 0):
        banned = [tokenizer.encode(lead + word, add_special_tokens=False) for word in words for lead in ("", " ")]
        [out] = text_llm.generate(prompt, bad_words=words, logit_bias=letters, max_tokens=NEW, **more)
        assert out.token_ids == generated(model, prompt, settings, bad_words_ids=banned or None)
        assert out.text not in texts and not any(word in out.text for word in words)
        words, texts = [*words, out.text[1 : 1 + length]], [*texts, out.text]


def test_a_bad_word_is_banned_with_and_without_a_space():
    tokenizer = tokenizers.byte_fallback()
    spellings = PromptReader(tokenizer, len(tokenizer), 64).spellings("ab")
    assert {tuple(tokenizer.convert_ids_to_tokens(each)) for each in spellings} == {("▁a", "b"), ("a", "b")}


def test_bad_words_join_the_models_own_rules():
    own = TokenRules.from_generation_config({"suppress_tokens": [0], "sequence_bias": [[[4, 1], 2.0]]}, [])
    joined, scores = own.banning([(2,), (4, 3)]), np.zeros((2, 5))
    for rules, row in zip((own, joined), scores, strict=True):
        rules.add_to(row, range(5), [4], is_start=False)
    assert scores.tolist() == [[-np.inf, 2, 0, 0, 0], [-np.inf, 2, -np.inf, -np.inf, 0]]


def test_min_length_counts_the_prompt():
    def least(settings, prompt_length, **given):
        defaults = GenerationDefaults.from_generation_config(settings, [])
        return defaults.resolve(sw.SamplingParams(**given), 101, 64, prompt_length, None).min_tokens

    assert [least({"min_length": 10}, length) for length in (4, 12)] == [6, 0]
    assert least({"min_length": 10, "min_new_tokens": 2}, 4) == least({"min_length": 10}, 4, min_tokens=2) == 2


def test_a_list_that_cannot_be_read_names_its_file():
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        GenerationDefaults.from_generation_config({"bad_words_ids": [3]}, [])
