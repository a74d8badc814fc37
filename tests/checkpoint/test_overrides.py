"""config_overrides reach the setting that the model reads, wherever its config keeps that."""

import pytest
from transformers import AutoConfig

from shardwise.checkpoint.source import ModelSource
from shardwise.models.families.registry import describe
from support.models import edit_json, tiny_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SECTIONS = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [0, 1, 1]}


def spec_with(folder, overrides):
    return describe(ModelSource(str(folder)).read_config(overrides))


def wrapper(**changes):
    return AutoConfig.for_model("qwen3_5", text_config=tiny_config("qwen3_5_text", **changes).to_dict())


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}])
def test_yarn_for_a_wrapped_model_keeps_its_other_settings(tmp_path, overrides):
    wrapper(rope_parameters=SECTIONS).save_pretrained(tmp_path)
    assert spec_with(tmp_path, overrides) == describe(wrapper(rope_parameters=SECTIONS | YARN))
    with pytest.raises(ValueError, match="'layers', which a qwen3_5_text config lacks"):
        spec_with(tmp_path, {"text_config": {"layers": 1}})


def test_a_wrapper_that_repeats_its_text_settings(tmp_path):
    AutoConfig.for_model("qwen2_5_vl", text_config={"num_hidden_layers": 3}).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    assert len(spec_with(tmp_path, {"num_hidden_layers": 2}).layers) == 2


@pytest.mark.parametrize(
    ("family", "overrides", "meaning"),
    [
        ("nemotron_h", {"num_hidden_layers": 3}, {"hybrid_override_pattern": "M-*"}),
        ("glm_moe_dsa", {"num_hidden_layers": 2}, {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}),
        ("deepseek_v32", {"first_k_dense_replace": 2}, None),
        ("llama4_text", {"no_rope_layer_interval": 1}, None),
        ("minimax_m2", {"rotary_dim": 4}, None),
        (
            "gemma4_text",
            {"num_hidden_layers": 4},
            {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        ),
    ],
)
def test_derived_settings_do_not_hide_an_override(tmp_path, family, overrides, meaning):
    tiny_config(family).save_pretrained(tmp_path)
    assert spec_with(tmp_path, overrides) == describe(tiny_config(family, **meaning or overrides))
