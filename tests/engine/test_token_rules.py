"""Tokens that a generation config bans or biases."""

import shutil

import pytest
import torch

import shardwise as sw
from shardwise.frontend.generation_config import GenerationDefaults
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


def test_min_length_counts_the_prompt():
    def least(settings, prompt_length, **given):
        defaults = GenerationDefaults.from_generation_config(settings, [])
        return defaults.resolve(sw.SamplingParams(**given), 101, 64, prompt_length, None).min_tokens

    assert [least({"min_length": 10}, length) for length in (4, 12)] == [6, 0]
    assert least({"min_length": 10, "min_new_tokens": 2}, 4) == least({"min_length": 10}, 4, min_tokens=2) == 2


def test_a_list_that_cannot_be_read_names_its_file():
    with pytest.raises(ValueError, match=r"generation_config\.json"):
        GenerationDefaults.from_generation_config({"bad_words_ids": [3]}, [])
