"""The towers whose processors need torchvision, on inputs made by hand."""

import pytest
import torch
import transformers

from shardwise.autoshard.modules.tower import encode_image, tower_skeleton
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.wrapped import TowerSource, is_of_tower, unwrapped_name, wrapped_name
from shardwise.sharding.module_plan import ModulePlan
from shardwise.tensors.module_tree import list_weights
from support import zoo
from support.models import assert_close

IDS = [5, *[zoo.IMAGE_TOKEN] * 4, 6]
CASES = {
    "llama4": (
        {"intermediate_size": 384, "vision_output_dim": 24, "projector_input_dim": 24, "projector_output_dim": 24},
        {"pixel_values": (1, 3, 32, 32)},
    ),
    "kimi_k25": ({}, {"pixel_values": (16, 3, 8, 8), "image_grid_thw": [[1, 4, 4]]}),
    "gemma4_unified": (
        {"patch_size": 2, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 8},
        {"pixel_values": (1, 4, 108), "image_position_ids": [[[0, 0], [1, 0], [0, 1], [1, 1]]]},
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [each for each in CASES if each in transformers.CONFIG_MAPPING])
@torch.no_grad()
def test_it_gives_what_the_text_model_would_be_given(family, tmp_path):
    (of_tower, shapes), kind = CASES[family], transformers.CONFIG_MAPPING[family]
    settings = zoo.shrunk_settings(kind())
    settings["vision_config"] = settings.get("vision_config", {}) | of_tower
    settings["text_config"] = {name: each for name, each in settings["text_config"].items() if each is not None}
    config = kind(**settings | ({"projection_hidden_size": 96} if family == "kimi_k25" else {}))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    zoo.rerandomised(model).save_pretrained(tmp_path)
    torch.manual_seed(0)
    inputs = {name: torch.randn(each) if type(each) is tuple else torch.tensor(each) for name, each in shapes.items()}
    expected = model(torch.tensor([IDS]), **inputs, output_hidden_states=True).hidden_states[0][0, 1:5]

    source = ModelSource(str(tmp_path))
    skeleton = tower_skeleton(TowerSource(source, config, "float32", read_catalog(source, config)))
    whole = ModulePlan("", 1, list_weights(skeleton.module), {}, {})
    tower = skeleton.fill(whole, 0, "cpu", None, lambda _: None)
    features = encode_image(tower, IDS, {name: each.numpy() for name, each in inputs.items()}, "cpu")
    assert_close(torch.from_numpy(features.vectors), expected)
    for name in (name for name in model.state_dict() if not is_of_tower(name)):
        bare = unwrapped_name(name)
        assert wrapped_name(config, bare if bare.startswith("lm_head") else f"model.{bare}") == name
