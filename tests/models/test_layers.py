"""Layers that differ from each other in ways that the interface allows, and no family has yet."""

import copy
from dataclasses import replace

import pytest

import shardwise as sw
from shardwise.models.families.registry import FAMILIES
from support.models import PROMPT, assert_folder_matches, assert_matches, greedy, saved, tiny

SECOND = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 10, "intermediate_size": 37}


def with_second_sizes(config):
    config = copy.deepcopy(config)
    config.update(SECOND)
    return config


@pytest.mark.parametrize("options", [{"tp": 3, "cache_split": "heads"}, {"tp": 1, "pp": 2}])
def test_layers_of_one_sublayer_and_of_their_own_sizes(options, tmp_path, monkeypatch):
    model, describe = tiny("smollm3"), FAMILIES["smollm3"]
    model.model.layers[1] = tiny("smollm3", seed=1, **SECOND).model.layers[1]  # which does not rotate

    def in_halves(config):
        spec = describe(config)
        layers = [
            half
            for layer in (spec.layers[0], describe(with_second_sizes(config)).layers[1])
            for half in (
                replace(layer, feed_forward=None, norms=layer.norms[:1]),
                replace(layer, name=f"{layer.name}_mlp", mixer=None, norms=layer.norms[1:]),
            )
        ]
        return replace(spec, layers=tuple(layers))

    monkeypatch.setitem(FAMILIES, "smollm3", in_halves)
    with sw.LLM(saved(model, tmp_path), **options) as llm:
        assert_matches(llm, model)
        prompt = llm.import_cache(llm.export_cache(PROMPT[::-1]))
        assert llm.generate(prompt, max_tokens=4, temperature=0)[0].token_ids == greedy(model, PROMPT[::-1], 4)


def test_stacked_experts_of_a_layer_that_is_configured_away(tmp_path):
    model = tiny("mixtral")
    saved(model, tmp_path, save_original_format=False)
    model.config.num_hidden_layers = 1
    assert_folder_matches(tmp_path, model, tp=1, config_overrides={"num_hidden_layers": 1})
    with pytest.raises(sw.ShardwiseError, match=r"experts\.\w+_proj .* the config has 3 experts"):
        sw.LLM(tmp_path, tp=1, config_overrides={"num_local_experts": 3})
