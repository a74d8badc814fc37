import random
import re

import numpy as np
import pytest
from transformers import AutoConfig

import shardwise as sw
from shardwise.config import Options
from shardwise.models.families.registry import FAMILIES, describe
from shardwise.models.shard_plan import plan_decoder
from shardwise.planning.layout import Layout, ModelWeights
from support.models import SIZES, assert_matches, dealt, saved, tiny

OF_KV_HEADS = re.compile(r"k_proj|v_proj|k_norm|in_proj_qkv|(mixer|mamba)\.in_proj|conv1d")  # and of recurrent groups
REPLICATED = re.compile(r"\.(gate|router|router\.layer|per_layer_\w+|shared_expert_gate|kv_a_proj_with_mqa)\.weight$")


def spec_of(family="llama", **changes):
    return describe(AutoConfig.for_model(family, **{"vocab_size": 101} | SIZES[family] | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_hold_each_item_once_but_for_shared_kv_heads(family):
    generator = random.Random(family)
    for _ in range(10):
        shares = [generator.uniform(0.1, 3) for _ in range(generator.randint(1, 9))]
        for name, tensor in plan_decoder(spec_of(family), shares).tensors.items():
            for axis, by_rank in tensor.splits.items():
                holders = np.bincount([i for runs in by_rank for run in runs for i in run])
                assert len(holders) == tensor.shape[axis]
                assert holders.min() >= 1 if OF_KV_HEADS.search(name) else (holders == 1).all()
            assert tensor.splits or len(tensor.shape) < 2 or REPLICATED.search(name)


@pytest.mark.parametrize(("inner", "tp"), [(256, 3), (65, 2), (5, 3)])
def test_leftovers_rotate_between_ranks(inner, tp):
    plan = plan_decoder(spec_of(num_hidden_layers=6, intermediate_size=inner), [1] * tp)
    for kind in ("inner", "heads"):
        assert len(set(np.sum(dealt(plan, kind), 0))) == 1


def test_shares_divide_heads_width_and_cache(tmp_path):
    changes = {"num_attention_heads": 8, "num_key_value_heads": 4}
    layout = Layout(ModelWeights(spec_of(**changes), "float32", None), ["cpu", "cpu"], Options(shares=[3, 1]))
    assert [dealt(layout.plan, kind)[0] for kind in ("heads", "inner")] == [[6, 2], [72, 24]]
    assert layout.footprints[0].cache_per_token == 3 * layout.footprints[1].cache_per_token
    model = tiny(**changes)
    with sw.LLM(saved(model, tmp_path), shares=[3, 1]) as llm:
        assert_matches(llm, model)
        assert [rank.weight_bytes for rank in llm.ranks] == [each.weights for each in layout.footprints]
        assert llm.ranks[0].weight_bytes / llm.ranks[1].weight_bytes == pytest.approx(3, rel=0.05)
