"""Each family in the formats that it ships in, through real ranks."""

import pytest

import shardwise as sw
from support.models import SIZES, assert_folder_matches, assert_matches, tiny
from support.published import in_layers, publish

WIDE = {"hidden_size": 64, "intermediate_size": 96}
MXFP4 = {"quant_method": "mxfp4"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}


def in_experts(name):
    return ".experts." in name


@pytest.mark.sweep("gpt_oss-mxfp4")
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        pytest.param("gpt_oss", MXFP4, {"tp": 2}, id="gpt_oss-mxfp4"),
        pytest.param("gpt_oss", NVFP4, {"tp": 3, "expert_parallel": True}, id="gpt_oss-nvfp4"),
        pytest.param("llama4_text", NVFP4, {"tp": 2}, id="llama4-nvfp4"),
        pytest.param("minimax_m2", AUTO_ROUND, {"tp": 2}, id="minimax_m2-auto-round"),
        pytest.param("mixtral", AWQ, {"tp": 3, "expert_parallel": True}, id="mixtral-awq"),
    ],
)
def test_experts_in_four_bits_run_and_are_saved(family, settings, options, tmp_path):
    model = publish(tiny(family, **WIDE), tmp_path / "published", settings, in_experts)
    with sw.LLM(tmp_path / "published", **options) as llm:
        assert_matches(llm, model)
        llm.save(tmp_path / "saved")
    assert_folder_matches(tmp_path / "saved", model, tp=1)


@pytest.mark.sweep("llama4_text")
@pytest.mark.parametrize("family", list(SIZES))
def test_every_matrix_of_the_layers_in_fp8_blocks(family, tmp_path):
    assert_folder_matches(tmp_path, publish(tiny(family), tmp_path, FP8, in_layers), tp=3)
