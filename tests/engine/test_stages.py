"""Pipeline stages, replicas, whole experts and a cache split by position, each against transformers."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import shardwise as sw
from shardwise.frontend.llm import engine_of
from shardwise.frontend.replica_router import Router
from shardwise.models.shard_plan import deal_layers
from shardwise.protocol.messages import Request, SamplingMetadata
from support import tokenizers
from support.models import (
    PROMPT,
    SIZES,
    assert_close,
    assert_folder_matches,
    assert_matches,
    greedy,
    logits_of,
    saved,
    tiny,
)
from support.processes import all_end, eventually

pytestmark = pytest.mark.slow

LONG = [(7 * index * index + index) % 101 for index in range(300)]


@pytest.fixture(scope="module")
def model():
    return tiny(num_hidden_layers=5, tie_word_embeddings=True, vocab_size=tokenizers.VOCABULARY)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    tokenizers.byte_level().save_pretrained(folder := tmp_path_factory.mktemp("five"))
    return saved(model, folder)


@pytest.fixture(scope="module")
def alone(folder):
    with sw.LLM(folder, tp=1) as running:
        yield running


LAYOUTS = {
    "three stages": {"tp": 1, "pp": 3, "draft": "ngram", "draft_tokens": {0: [1, 2], 1: [3]}},
    "two by two": {"tp": 2, "pp": 2},
    "replicas of stages": {"tp": 1, "pp": 2, "dp": 2},
    "by position": {"tp": 3},
}


@pytest.fixture(scope="module", params=LAYOUTS)
def spread(request, folder):
    with sw.LLM(folder, kv_cache_tokens=384, max_context=384, **LAYOUTS[request.param]) as running:
        yield running


def test_logits_and_tokens_are_those_of_transformers(spread, model):
    assert_matches(spread, model)
    assert_close(spread.logits(LONG), logits_of(model, LONG))  # several chunks are in flight


def test_a_batch_that_overflows_the_cache_gives_the_tokens_of_one_process(spread, alone):
    prompts = [LONG[:length] for length in range(1, 130, 9)] + [[5, 6, 7] * 9]
    params = [
        sw.SamplingParams(max_tokens=20 + 3 * index, temperature=index % 2, seed=index, presence_penalty=index % 3 / 2)
        for index in range(len(prompts))
    ]
    ours, theirs = (each.generate(prompts, params, ignore_eos=True) for each in (spread, alone))
    assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"regex": "[a-c]{5}"}, {"n": 3, "temperature": 1, "seed": 2, "top_p": 0.7}]
)
def test_other_ways_of_decoding(spread, alone, options):
    ours, theirs = (each.generate(LONG[:60], max_tokens=8, **options) for each in (spread, alone))
    assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]


def test_hidden_states_and_prompt_embeddings(spread, alone, model):
    assert_close(sw.debug.capture(spread, LONG[:150]), sw.debug.capture(alone, LONG[:150]))
    vectors = spread.as_transformers().get_input_embeddings()(torch.tensor(PROMPT))
    assert spread.generate(vectors, max_tokens=5, ignore_eos=True)[0].token_ids == greedy(model, PROMPT, 5)


def test_a_save_and_a_cancel_between_running_steps(spread, model, tmp_path):
    with (
        spread.stream(PROMPT, ignore_eos=True) as cancelled,
        spread.stream([3], max_tokens=30, ignore_eos=True) as kept,
    ):
        next(cancelled)
        spread.save(tmp_path / "saved")
        cancelled.cancel()
        assert [token for piece in kept for token in piece.token_ids] == greedy(model, [3], 30)
    assert_close(type(model).from_pretrained(tmp_path / "saved").state_dict(), model.state_dict(), 0)


def test_one_host_opens_no_port(spread):
    assert not [each for rank in spread.ranks for each in psutil.Process(rank.pid).net_connections("inet")]


def test_a_stage_holds_only_its_layers_and_their_cache(folder, model, alone):
    def size(module):
        return sum(each.nbytes for each in module.parameters())

    layer, table, norm = map(size, (model.model.layers[0], model.model.embed_tokens, model.model.norm))
    with sw.LLM(folder, pp=3, shares=[1, 3, 1]) as llm:
        assert [each.weight_bytes for each in llm.ranks] == [table + layer, 3 * layer, layer + norm + table]
        assert [5 * each.cache_bytes // alone.ranks[0].cache_bytes for each in llm.ranks] == [1, 3, 1]
        assert_matches(llm, model)


def test_layers_are_dealt_by_their_cost():
    assert list(map(len, deal_layers([1] * 29 + [9], [1, 1]))) == [19, 11]
    assert list(map(len, deal_layers([1, 1, 50], [9, 1, 1]))) == [1, 1, 1]
    assert sorted(map(len, deal_layers([1] * 126, [1] * 8))) == [15] * 2 + [16] * 6


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}, {"tp": 2}),
        ("bloom", {}, {"tp": 3, "cache_split": "positions"}),
        ("gpt_neox", {}, {"tp": 1, "backend": "reference"}),
        ("gemma2", {}, {"tp": 3, "backend": "reference"}),
        ("mixtral", {}, {"tp": 2, "expert_parallel": True}),
    ],
)
def test_families_on_two_stages(tmp_path, family, changes, options):
    model = tiny(family, **changes)
    assert_folder_matches(saved(model, tmp_path), model, pp=2, **options)


@pytest.mark.exhaustive
def test_stages_on_the_gpu_kernels(tmp_path):
    model = tiny("qwen3_moe", num_key_value_heads=1)
    with sw.LLM(saved(model, tmp_path), tp=2, pp=2, expert_parallel=True, backend="cuda", max_context=64) as llm:
        assert llm.generate(PROMPT, max_tokens=2)[0].token_ids == greedy(model, PROMPT, 2)


@pytest.mark.parametrize("options", [{"tp": 2}, {"tp": 6}, {"tp": 3, "quantize": "int8"}])
def test_whole_experts(tmp_path, options):
    model = tiny("qwen3_moe")
    folder = saved(model, tmp_path / "model")
    with sw.LLM(folder, expert_parallel=True, **options) as llm, sw.LLM(folder, **options | {"tp": 1}) as whole:
        assert_close(llm.logits(PROMPT), whole.logits(PROMPT) if "quantize" in options else logits_of(model, PROMPT))
        assert llm.generate(PROMPT, max_tokens=9)[0].token_ids == whole.generate(PROMPT, max_tokens=9)[0].token_ids
        llm.import_cache(whole.export_cache(PROMPT))  # which shows that they hold the same weights


def test_one_kv_head_on_four_ranks_takes_a_quarter_of_the_cache_each(tmp_path):
    model = tiny(num_key_value_heads=1)
    with sw.LLM(saved(model, tmp_path), tp=1) as whole, sw.LLM(tmp_path, tp=4, draft=tmp_path, draft_tokens=3) as llm:
        assert [each.cache_bytes for each in llm.ranks] == [2 * whole.ranks[0].cache_bytes // 4] * 4  # with the draft's
        [out] = llm.generate(LONG, max_tokens=40)
        assert out.token_ids == whole.generate(LONG, max_tokens=40)[0].token_ids
        assert out.accepted == out.drafted > 20
    with sw.LLM(tmp_path, tp=4, cache_split="heads") as copied:
        assert {each.cache_bytes for each in copied.ranks} == {whole.ranks[0].cache_bytes}


def test_a_window_frees_blocks_that_are_split_by_position(tmp_path):
    model = tiny("mistral", sliding_window=20)
    with sw.LLM(saved(model, tmp_path), tp=3, pp=2, kv_cache_tokens=96) as llm:
        assert_matches(llm, model, LONG, new_tokens=60)


def test_a_cache_too_small_for_the_longer_blocks_stays_split_by_heads(tmp_path):
    with sw.LLM(saved(tiny("mistral", sliding_window=20), tmp_path), tp=4, kv_cache_tokens=64) as llm:
        assert llm.max_context == 1024


def test_replicas_share_the_requests_of_a_model_with_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "olmo", SIZES["llama"])
    model = tiny("olmo")
    with sw.LLM(saved(model, tmp_path), tp=2, dp=2) as llm, ThreadPoolExecutor(4) as threads:
        outs = threads.map(lambda count: llm.generate([PROMPT, [count]], max_tokens=count), range(1, 5))
        assert [[out.token_ids for out in each] for each in outs] == [
            [greedy(model, PROMPT, count), greedy(model, [count], count)] for count in range(1, 5)
        ]
        assert eventually(lambda: engine_of(llm).client.latest_load.sampled == 20)
        assert all(each.sampled for each in engine_of(llm).client._loads)


def test_a_request_goes_to_the_least_busy_replica_or_to_its_prefix():
    router, first = Router(3), Request(0, LONG, SamplingMetadata())
    assert router.choose(first, [2, 1, 0]) == 2
    assert router.choose(Request(1, [*LONG, 4, 5], SamplingMetadata()), [0, 0, 0]) == 2
    assert router.choose(Request(1, LONG[:40], SamplingMetadata()), [0, 0, 0]) == 2
    assert router.choose(first, [1, 0, 1]) == 1
    assert router.choose(Request(2, PROMPT, SamplingMetadata(), is_continued=True), [1, 1, 0]) == 2
    assert router.choose(Request(3, [*PROMPT, 9], SamplingMetadata(), is_continued=True), [0, 0, 7]) == 2
    beams = [Request(4, [index, 0], SamplingMetadata(), is_continued=True) for index in range(40_000)]
    assert {router.choose(each, [0, 1, 1]) for each in beams[100:]} == {0}
    assert {router.choose(each, [1, 0, 1]) for each in beams[:100]} == {1}


@pytest.mark.parametrize("rank", [1, 2, 7])
def test_a_stuck_rank_is_named_while_another_replica_runs(endless_folder, rank):
    with sw.LLM(endless_folder, tp=2, pp=2, dp=2, timeout=0.5) as llm:
        os.kill(llm.ranks[rank].pid, signal.SIGSTOP)
        time.sleep(0.1)
        with pytest.raises(sw.RankFailed, match=f"Rank {rank} is stuck"):
            llm.generate([PROMPT, PROMPT])
        assert all_end([each.pid for each in llm.ranks])


def test_a_killed_stage_is_named(endless_folder):
    with sw.LLM(endless_folder, pp=2) as llm, llm.stream(PROMPT) as stream:
        next(stream)
        os.kill(llm.ranks[1].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed, match="Rank 1 was killed"):
            list(stream)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 3}, "only 2 layers"),
        ({"pp": 0}, "pp must be an integer"),
        ({"tp": 16, "pp": 2, "dp": 9}, r"tp \* pp \* dp must be"),
        ({"pp": 2, "devices": ["cpu"] * 3}, "3 entries, which 2 stages"),
        ({"tp": 2, "dp": 2, "shares": [1] * 4}, "4 entries for 2 ranks in a replica"),
        ({"expert_parallel": True}, "has none"),
        ({"cluster": "slurm"}, "cluster must be one of"),
        ({"cluster": "ray", "devices": ["cpu"]}, "With cluster, devices"),
        ({"cluster": "torchrun"}, "torchrun has started"),
        ({"pipeline_parallel_size": 2}, "Use 'pp'"),
    ],
)
def test_refusals(llama_folder, options, message):
    with pytest.raises(ValueError, match=message):
        sw.LLM(llama_folder, **options)
