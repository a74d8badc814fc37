"""The sizes that `shardwise plan` shows for a quantized checkpoint."""

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

from shardwise.cli.app import app
from shardwise.quantization.methods.expected import expected_formats
from support.models import tiny, tiny_config
from support.published import publish

ATTENTION, EXPERT = "model.layers.1.self_attn.q_proj.weight", "model.layers.10.mlp.experts.7.gate_proj.weight"
INT4 = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 32}}
MIXED = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}


def plan_of(folder):
    return CliRunner().invoke(app, ["plan", str(folder), "--tp", "1"], catch_exceptions=False).stdout


def test_gpt_oss_20b_from_its_config(tmp_path):
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32}
    AutoConfig.for_model("gpt_oss", quantization_config=quantization, **sizes).save_pretrained(tmp_path)
    printed = plan_of(tmp_path)
    assert "estimated from its config" in printed and "13.8 GB" in printed


def test_local_files_need_no_estimate(tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32}
    publish(tiny(), tmp_path, settings)
    exact = plan_of(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    estimated = [line for line in plan_of(tmp_path).splitlines() if "estimated from its config" not in line]
    assert exact.splitlines() == estimated


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate"]}, ["fp8", "fp8"]),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32, "dynamic": {"-:.*attn.*": {}}}, [None, "int8"]),
        ({"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.1.*"]}, [None, "nvfp4"]),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, ["fp8", "nvfp4"]),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": INT4}}
            | {"ignore": ["re:.*experts.*"]},
            ["int4", None],
        ),
    ],
)
def test_each_makers_list_of_skipped_modules(settings, kinds):
    config = tiny_config("llama", quantization_config={"quant_method": "modelopt"} | settings)
    formats = expected_formats(config, [ATTENTION, EXPERT], [ATTENTION])
    assert [formats[name].kind if name in formats else None for name in (ATTENTION, EXPERT)] == kinds
