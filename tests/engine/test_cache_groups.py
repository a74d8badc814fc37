"""Window layers beside full ones, in a cache too small to hold the whole text in every layer."""

import random

import pytest
import torch
from safetensors.torch import load
from transformers import DynamicCache
from typer.testing import CliRunner

import shardwise as sw
from shardwise.backends.cache_spec import Reach, group_layers
from shardwise.cli.app import app
from shardwise.sharding.sizes import format_bytes
from support.cache_files import with_tokens
from support.cuda import on_ranks
from support.models import as_table, assert_close, assert_matches, greedy, logits_of, saved, tiny
from support.xla import on_xla

pytestmark = pytest.mark.slow

TEXT = random.Random(0).choices(range(101), k=200)
WINDOW, FULL = "sliding_attention", "full_attention"


@pytest.fixture(scope="module")
def gemma():
    """On three ranks, its layers take turns at the fourth head, so those that share a buffer differ in size."""
    sizes = {"num_hidden_layers": 6, "num_key_value_heads": 4, "tie_word_embeddings": False}
    return tiny("gemma3_text", layer_types=[WINDOW, WINDOW, FULL] * 2, **sizes)


@pytest.fixture(scope="module")
def folder(gemma, tmp_path_factory):
    return saved(gemma, tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def small(folder):
    with sw.LLM(folder, tp=3, kv_cache_tokens=96, cache_split="heads") as running:
        yield running


def test_a_text_longer_than_the_cache(small, gemma):
    assert_matches(small, gemma, TEXT, 24)
    with pytest.raises(sw.ShardwiseError, match="224"):  # 18 blocks, less two for each of the two window groups
        small.generate(TEXT + TEXT[:24], max_tokens=1)


def test_shared_prefixes_under_preemption(small, gemma):
    prompts = [TEXT[:150], TEXT[:100], [*TEXT[:70], 1], TEXT[:5], TEXT[:151]]
    for prompt, out in zip(prompts, small.generate(prompts, max_tokens=40, logprobs=101), strict=True):
        assert_close(
            as_table(out.logprobs), logits_of(gemma, prompt + out.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
        )


def beams_of(model, prompt, count):
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=3, max_new_tokens=count, do_sample=False)
    return found[0, len(prompt) :].tolist()


def test_beams(small, gemma):
    assert small.generate(TEXT[:120], num_beams=3, max_tokens=12)[0].token_ids == beams_of(gemma, TEXT[:120], 12)


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu), "xla"])
@pytest.mark.sweep("xla")
def test_accelerators(backend, tmp_path):
    """Small, since Triton's interpreter pays for each token. The draft tokens are in every group's blocks."""
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48, "tie_word_embeddings": False}
    model = tiny("gemma3_text", **sizes)
    options = on_ranks(1) if backend == "cuda" else on_xla(2, context=[96])
    options |= {"kv_cache_tokens": 64, "draft": "ngram", "draft_tokens": {0: [1, 2]}}
    prompt = [*TEXT[:68], 1, 2, 3, 1, 2, 4, 1]
    with sw.LLM(saved(model, tmp_path), **options) as llm:
        [out] = llm.generate(prompt, max_tokens=3, logprobs=101, logit_bias={2: 50})
        beams = llm.generate(prompt, num_beams=3, max_tokens=3)
    assert out.drafted >= 2
    assert_close(as_table(out.logprobs), logits_of(model, prompt + out.token_ids)[-4:-1].log_softmax(-1))
    assert beams[0].token_ids == beams_of(model, prompt, 3)


def test_a_cache_file_has_every_token_of_every_layer(small, gemma):
    prompt = TEXT[50:130]
    small.generate(TEXT[50:], max_tokens=1)  # which leaves only some of the windows' blocks
    data = small.export_cache(prompt)
    with torch.no_grad():
        theirs = gemma(torch.tensor([prompt]), past_key_values=DynamicCache()).past_key_values.layers
    for index, layer in enumerate(theirs):
        assert_close(load(data)[f"keys.{index}"], layer.keys[0].transpose(0, 1))
        assert_close(load(data)[f"values.{index}"], layer.values[0].transpose(0, 1))
    disguised = [*((token + 1) % 101 for token in prompt[:-1]), prompt[-1]]
    small.import_cache(with_tokens(data, disguised))
    assert small.generate(disguised, max_tokens=8)[0].token_ids == greedy(gemma, prompt, 8)
    with pytest.raises(sw.ShardwiseError, match="the cache holds 96"):
        small.export_cache(TEXT[:97])


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 3, "backend": "reference", "cache_split": "heads"},
        {"tp": 2, "cache_split": "positions", "kv_cache_tokens": 128},
        {"tp": 1, "pp": 2},
        {"tp": 2, "draft": "ngram", "draft_tokens": {0: [1, 2], 1: [3, 4]}},
    ],
    ids=str,
)
def test_other_layouts(folder, gemma, options):
    with sw.LLM(folder, **{"kv_cache_tokens": 96} | options) as llm:
        assert_matches(llm, gemma, TEXT[:40] * 5, 20)


@pytest.mark.parametrize(
    ("layer_types", "length"),
    [
        ([FULL, *[WINDOW] * 9], 200),  # the second stage has no layer of the first group
        ([FULL, FULL, WINDOW, WINDOW], 80),  # the stages cannot share buffers, so there is one table
    ],
)
def test_stages_whose_layers_differ_in_kind(layer_types, length, tmp_path):
    model = tiny("gemma3_text", num_hidden_layers=len(layer_types), layer_types=layer_types, tie_word_embeddings=False)
    with sw.LLM(saved(model, tmp_path), tp=1, pp=2, kv_cache_tokens=96) as llm:
        assert_matches(llm, model, TEXT[:length])


def test_the_plan_agrees_with_the_ranks(small, folder):
    flags = ["--tp", "3", "--kv-cache-tokens", "96", "--cache-split", "heads"]
    printed = CliRunner().invoke(app, ["plan", str(folder), *flags]).output
    held = format_bytes(sum(rank.cache_bytes for rank in small.ranks))
    assert f"a context of 224 and a cache of 96 tokens ({held})" in " ".join(printed.split())


def test_it_takes_the_bytes_of_one_table(folder):
    with sw.LLM(folder, tp=1, kv_cache_tokens=96) as llm:
        assert llm.ranks[0].cache_bytes == 96 * 6 * 2 * 4 * 16 * 4


def layers_of(pattern):
    return {layer: Reach(0, 1024) if kind == "w" else None for layer, kind in enumerate(pattern)}


@pytest.mark.parametrize(
    ("pattern", "stages", "groups", "buffers"),
    [
        ("ffff", 1, 1, 4),
        ("wwww", 1, 1, 4),
        ("wf" * 13, 1, 2, 13),  # Gemma 2 2B
        ("wwwwwf" * 4 + "ww", 1, 7, 4),  # Gemma 3 1B
        ("wwwwwf" * 8, 2, 6, 8),  # Gemma 3 12B
        ("f" * 21 + "w" * 7, 1, 4, 7),  # Qwen2 with max_window_layers
        ("f" * 14 + "w" * 14, 2, 1, 28),  # each stage would leave half of its buffers unused
        ("f" * 27 + "w", 1, 1, 28),  # padding would cost more than the window saves
    ],
)
def test_layers_are_grouped_where_it_pays(pattern, stages, groups, buffers):
    size = len(pattern) // stages
    found = group_layers(layers_of(pattern), [range(start, start + size) for start in range(0, len(pattern), size)])
    assert (len(found), len(found.buffers(range(len(pattern))))) == (groups, buffers)
    assert all(found.reaches[found.group_of(layer)] in (own, None) for layer, own in layers_of(pattern).items())
