"""What is particular to the checkpoints of gated delta net and Mamba-2 models."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.models.families.registry import FAMILIES
from support.adapters import trained
from support.models import PROMPT, assert_close, assert_folder_matches, logits_of, saved, tiny
from support.published import in_layers, publish

pytestmark = pytest.mark.slow
HYBRIDS = ["qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid"]
GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": False}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.sweep("nemotron_h-cpu")
def test_a_rank_may_hold_no_head(family, backend, tmp_path):
    model = tiny(family)
    assert_folder_matches(saved(model, tmp_path), model, shares=[1e-4, 1], backend=backend)


@pytest.mark.parametrize(
    ("family", "settings", "left"),
    [
        ("qwen3_5_text", BLOCKS, ("_a", "_z")),
        ("qwen3_next", BLOCKS, ("_ba",)),
        ("nemotron_h", BLOCKS, ()),
        ("qwen3_5_text", GPTQ, ("_a", "_b", "out_proj")),
    ],
    ids=["mixed", "interleaved", "mamba", "gptq"],
)
@pytest.mark.sweep("mixed")
def test_quantized_projections_beside_others(family, settings, left, tmp_path):
    sizes = {"linear_value_head_dim": 8} if settings is GPTQ else {}
    model = publish(tiny(family, **sizes), tmp_path, settings, lambda name: in_layers(name) and not name.endswith(left))
    assert_folder_matches(tmp_path, model, tp=3, dtype="float32")


def test_what_sets_the_decay_is_neither_quantized_nor_rounded(tmp_path):
    file = saved(tiny("qwen3_5_text"), tmp_path) / "model.safetensors"
    with sw.LLM(tmp_path, tp=2, dtype="bfloat16", quantize="int4") as llm:
        llm.save(tmp_path / "saved")
    before, after, mixer = load_file(file), load_file(tmp_path / "saved" / file.name), "model.layers.0.linear_attn"
    for name, dtype in {"A_log": torch.float32, "dt_bias": torch.float32, "in_proj_a.weight": torch.bfloat16}.items():
        assert_close(after[f"{mixer}.{name}"], before[f"{mixer}.{name}"].to(dtype), 0)
    assert {after[f"{mixer}.{name}.weight"].dtype for name in ("in_proj_qkv", "in_proj_z", "out_proj")} == {torch.uint8}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["nemotron_h", "granitemoehybrid"])
def test_the_modules_names_open_and_the_published_ones_are_saved(family, tmp_path):
    model, file = tiny(family), tmp_path / "model.safetensors"
    published = {name.replace("embedding.", "embeddings.") for name in load_file(saved(model, tmp_path) / file.name)}
    save_file(model.state_dict(), file)
    with sw.LLM(tmp_path, tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))
        llm.save(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / file.name).keys() == published


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", HYBRIDS)
def test_an_adapter_on_the_input_projections(family, tmp_path):
    base = tiny(family)
    model = trained(base, tmp_path / "adapter", target_modules=r".*\.(in_proj\w*|q_proj)")
    assert_folder_matches(saved(base, tmp_path / "base"), model, adapter=tmp_path / "adapter")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", HYBRIDS)
def test_int8_that_was_saved_from_transformers_code_opens(family, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, family)
        with sw.LLM(saved(tiny(family), tmp_path), tp=1, quantize="int8") as llm:
            expected = llm.logits(PROMPT)
            llm.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=2) as llm:
        assert_close(llm.logits(PROMPT), expected)
