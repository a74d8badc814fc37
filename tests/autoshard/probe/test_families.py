"""Checkpoints of many families, split by probing on real ranks. tests/sweep.py runs them all."""

import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import shardwise as sw
from shardwise.sharding.plan import read_plan
from support import zoo
from support.sweeping import run_cases, save_case, save_type
from support.tiers import selected

pytestmark = pytest.mark.slow

SAMPLE = {
    2: "llama gpt2 opt gpt_oss bitnet bart falcon_h1 qwen3_5 deepseek_v3 @bert @vit @clip @whisper @qwen3_vl",
    3: "mixtral olmoe gemma3_text llama4_text lfm2 qwen3_next @albert @deberta-v2 @mpnet @swin @dinov2 @llava @t5",
}
L = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
T5 = {"d_model": 32, "d_kv": 8, "num_heads": 6, "d_ff": 48, "num_layers": 2, "decoder_start_token_id": 0}
EIGHT = {"hidden_size": 64, "num_attention_heads": 8}
FALCON = {"ffn_hidden_size": 96}
# Layouts that other systems get wrong: the type, its settings and the rank counts.
HARD = {
    "odd vocabulary": ("phi", L, [2, 3]),
    "q k v by head": ("bloom", EIGHT, [2, 3]),
    "q k v by head, parallel residual": ("gpt_neox", EIGHT | {"intermediate_size": 96}, [2, 3]),
    "q k v by head, serial residual": (
        "gpt_neox",
        EIGHT | {"intermediate_size": 96, "use_parallel_residual": False},
        [2, 3],
    ),
    "all q, all k, all v": ("mpt", EIGHT, [2, 3]),
    "q v k in four blocks": ("codegen", EIGHT | {"rotary_dim": 4, "n_inner": 96}, [2, 3]),
    "one kv head, seven heads": ("falcon", FALCON | {"hidden_size": 56, "num_attention_heads": 7}, [2]),
    "fused groups": ("falcon", FALCON | EIGHT | {"new_decoder_architecture": True, "num_kv_heads": 2}, [2]),
    "one kv head": ("gpt_bigcode", {"n_embd": 64, "n_head": 4, "n_inner": 96, "multi_query": True}, [2]),
    "many kv heads": ("gpt_bigcode", {"n_embd": 64, "n_head": 4, "n_inner": 96, "multi_query": False}, [2]),
    "fused gate and up": ("phi3", L | {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 5}, [2, 4]),
    "norm across heads": ("olmo2", L, [2, 4]),
    "norm within a head": ("qwen3", L | {"head_dim": 16}, [2, 4]),
    "bloom's slopes": ("bloom", {"hidden_size": 48, "num_attention_heads": 6}, [2, 4]),
    "mpt's slopes": ("mpt", {"hidden_size": 48, "num_attention_heads": 6}, [2, 4]),
    "bias table": ("t5", T5, [2, 4]),
    "more ranks than heads": ("llama", L | {"num_attention_heads": 2, "num_key_value_heads": 1}, [3]),
}


@torch.no_grad()
def hard_model(name):
    model_type, settings, _ = HARD[name]
    layers = {} if model_type == "t5" else {"num_hidden_layers": 2}
    config = AutoConfig.for_model(model_type, vocab_size=101, pad_token_id=0, eos_token_id=2, **layers, **settings)
    model = zoo.rerandomised(
        (AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM).from_config(config)
    )
    if model_type == "phi":
        model.lm_head.bias.fill_(-50)  # so that a padded logit of zero would win
    for key, weight in model.named_parameters():
        if model_type in ("olmo2", "qwen3") and key.endswith(("q_proj.weight", "k_proj.weight")):
            weight[: len(weight) // 2] *= 5
    return model


def hard_inputs(name):
    is_pair = HARD[name][0] == "t5"
    ids = torch.randint(101, (2, 11 if is_pair else 40), generator=torch.Generator().manual_seed(0))
    ids[0, :4] = torch.tensor([0, 50, 51, 100])
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, :7].contiguous() if is_pair else ids}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, request):
    names, counts = (selected(request, test_it_is_split_and_matches_transformers, each) for each in ("name", "ranks"))

    @functools.cache
    def on(ranks):
        folder, cases = tmp_path_factory.mktemp("families"), {}
        for name in (name for name, count in zip(names, counts, strict=True) if count == ranks):
            if name in HARD:
                cases[name] = save_case(hard_model(name), folder / name, hard_inputs(name))
                assert cases[name].new_tokens
            else:
                cases[name] = save_type(name.lstrip("@"), name[0] != "@", folder)
        return run_cases(cases, ranks)

    return on


@pytest.mark.parametrize(
    ("ranks", "name"),
    [(ranks, name) for ranks, names in SAMPLE.items() for name in names.split()]
    + [(ranks, name) for name, (_, _, counts) in HARD.items() for ranks in counts],
)
@pytest.mark.sweep("^2-(llama|gpt2|gpt_oss|bart|qwen3_5|@bert|@clip|fused|norm across|q k v by head$|one kv head$)")
def test_it_is_split_and_matches_transformers(ranks, name, outcomes):
    outcome = outcomes(ranks)[name]
    assert not outcome.fault, outcome.fault
    assert outcome.fraction >= (0.8 if "one kv head" in name or "more ranks" in name else 0.9)


def held(plan, name):
    return [[index for run in ranges for index in run] for ranges in read_plan(plan).splits[name].ranges]


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_bias_table_follows_the_heads(ranks):
    plan = sw.plan(hard_model("bias table"), tp=ranks)
    for stack in ("encoder", "decoder"):
        heads = held(plan, f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
        channels = held(plan, f"{stack}.block.1.layer.0.SelfAttention.q.weight")
        assert heads == [[channel // 8 for channel in own[::8]] for own in channels]


def test_a_rank_holds_matching_gate_and_up_rows():
    plan = sw.plan(hard_model("fused gate and up"), tp=4)
    inner = held(plan, "model.layers.0.mlp.down_proj.weight")
    assert held(plan, "model.layers.0.mlp.gate_up_proj.weight") == [own + [96 + row for row in own] for own in inner]


def test_leftovers_rotate_between_layers():
    model = zoo.build("llama", num_hidden_layers=6, intermediate_size=256, vocab_size=210)
    assert len(set(sw.plan(model, tp=3).bytes_per_rank)) == 1


def test_shares():
    plan = sw.plan(zoo.build("llama", num_attention_heads=8, num_key_value_heads=4), shares=[3, 1])
    assert [len(own) for own in held(plan, "model.layers.1.self_attn.q_proj.weight")] == [96, 32]
