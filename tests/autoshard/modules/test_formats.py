"""Every weight format under a model's own code: rounded while loading, published, and saved again."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.checkpoint.safetensors_file import list_tensors
from support import custom, zoo
from support.models import PROMPT, assert_close, assert_matches, edit_json, logits_of, saved, tiny
from support.published import publish

pytestmark = pytest.mark.slow

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SETTINGS = {
    "gptq": GPTQ,
    "act-order": GPTQ | {"desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
    "fp8": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "fp4": NF4 | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "llm.int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
}


def logits_through(model):
    return model(torch.tensor([PROMPT])).logits[0]


def quantized_items(folder):
    tensors = list_tensors(folder / "model.safetensors")
    return sum(torch.Size(each.shape).numel() for each in tensors.values() if each.dtype == "uint8")


def with_head_as_the_decoder_rounds_it(folder, scratch):
    """Under a model's own code, the head would get 8 bits instead."""
    with sw.LLM(folder, tp=1, quantize="int4") as llm:
        llm.save(scratch)
    rounded = load_file(scratch / "model.safetensors")
    [head] = [name.removesuffix(".int6_scales") for name in rounded if re.search(r"(head|wte)\.weight\.int6", name)]
    parts = {name: each for name, each in rounded.items() if name.startswith(head)}
    save_file(load_file(folder / "model.safetensors") | parts, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "shardwise"})


@pytest.mark.sweep("mixtral-int4")
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "qwen2_moe", "llama4_text", "gpt2"])
def test_the_decoder_and_a_models_own_code_quantize_alike_and_open_each_others_folders(family, kind, tmp_path):
    source = saved(tiny(family), tmp_path / "source")
    if kind == "int4":
        with_head_as_the_decoder_rounds_it(source, tmp_path / "head")
    with sw.LLM(source, tp=1, quantize=kind) as llm:
        expected = llm.logits(PROMPT)
        llm.save(tmp_path / "decoder")
    with sw.load(source, tp=2, quantize=kind, dtype="float32") as model:
        assert_close(logits_through(model), expected)
        assert [rank.weight_bytes for rank in model.ranks] == model.plan.bytes_per_rank
        model.save(tmp_path / "own")
    assert quantized_items(tmp_path / "own") == quantized_items(tmp_path / "decoder")
    with sw.LLM(tmp_path / "own", tp=1) as llm:
        assert_close(llm.logits(PROMPT), expected)
    held = []
    for folder in ("own", "decoder"):
        with sw.load(tmp_path / folder, tp=1, dtype="float32") as model:
            assert_close(logits_through(model), expected)
            held.append(model.ranks[0].weight_bytes)
    assert held[0] == held[1] == sw.plan(tmp_path / "own", tp=1).bytes_per_rank[0]


@pytest.mark.sweep("olmoe-gptq")
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("olmo2", layout) for layout in SETTINGS),
        *[("olmoe", "gptq"), ("mixtral", "nvfp4"), ("gpt2", "act-order"), ("gpt_oss", "mxfp4")],
        *[("gpt_oss", "fp8"), ("llama4_text", "fp8"), ("granitemoe", "fp8")],
    ],
)
def test_a_published_checkpoint_is_held_as_it_is_and_saved(family, layout, tmp_path):
    build = zoo.build if family in ("olmo2", "olmoe", "granitemoe") else tiny
    whole = tiny(family, n_embd=64, n_head=4) if family == "gpt2" else build(family, **SIZES)
    reference = publish(whole, tmp_path / "source", SETTINGS[layout])
    with sw.load(tmp_path / "source", tp=2, dtype="float32") as model:
        assert_close(logits_through(model), logits_of(reference, PROMPT))
        model.save(tmp_path / "saved")
    in_layers = sum(each.numel() for name, each in whole.named_parameters() if each.ndim > 1 and ".0." in name)
    assert quantized_items(tmp_path / "saved") > in_layers * 0.9  # of two layers or more, at 4 bits or more
    with sw.LLM(tmp_path / "saved", tp=1) as llm:
        assert_matches(llm, reference, new_tokens=2)


def test_a_quantizers_tensor_that_the_model_cannot_apply_is_refused(tmp_path):
    publish(zoo.build("olmo2", **SIZES), tmp_path, SETTINGS["awq"])
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.layers.0.mlp.act_fn.scales": torch.rand(96)}, file)
    with pytest.raises(sw.ShardwiseError, match=r"act_fn\.scales.*no place"):
        sw.load(tmp_path, tp=1)


def test_a_plan_file_of_an_earlier_release():
    plan = sw.plan(custom.Mlp(), tp=1, quantize="int8")
    document = json.loads(plan.to_json())
    for each in document["tensors"].values():
        each |= {"int8_axis": 1} if each.pop("quantization", None) else {}
    assert sw.Plan.from_json(json.dumps(document)).to_json() == plan.to_json()
