"""The plan as a document: its text, its JSON, and the check of an edited one."""

import json

import pytest
from transformers import LlamaConfig

import shardwise as sw
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.probe.given_plan import checked
from shardwise.autoshard.probe.subject import Subject
from shardwise.sharding.plan import read_plan
from support import zoo
from support.models import tiny

pytestmark = pytest.mark.slow

MLP, ATTENTION = "model.layers.1.mlp.", "model.layers.1.self_attn."


@pytest.fixture(scope="module")
def model():
    return tiny(attention_bias=True, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def plan(model):
    return sw.plan(model, tp=2)


@pytest.fixture(scope="module")
def check(model):
    subject = Subject(Skeleton.of(model, "auto").module, None)
    return lambda document: sw.Plan(checked(read_plan(document), subject))


def entry(document, name):
    return next(region["weights"][name] for region in document["regions"].values() if name in region["weights"])


def test_its_text():
    lines = [" ".join(line.split()) for line in str(sw.plan(tiny("mixtral"), tp=2)).splitlines()]
    assert lines[0] == "MixtralForCausalLM on 2 ranks: 99.7% of the layers' matrices is split"
    assert lines[1].startswith("Weights on each rank: 3")
    assert "model.layers.*.self_attn.q_proj.weight (x2) column: 32 + 32 of 64" in lines
    assert any(line.startswith("model.layers.*.mlp.gate.weight (x2) 2.0 kB: its output decides") for line in lines)


def test_a_matrix_that_one_rank_holds_whole_is_not_split():
    plan = sw.plan(tiny(num_key_value_heads=1), tp=2)
    assert plan.sharded_fraction == pytest.approx((2 * 64 + 3 * 96) / (2 * 64 + 3 * 96 + 2 * 16))


@pytest.mark.parametrize("model_type", ["olmo2", "bloom", "gpt_oss", "phi3"])
def test_json_both_ways(model_type):
    plan = sw.plan(zoo.build(model_type), tp=3)
    assert sw.Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(encoding, plan, tmp_path):
    (tmp_path / "plan.json").write_text(plan.to_json(), encoding, newline="\r\n")
    assert read_plan(tmp_path / "plan.json") == read_plan(plan)


def test_right_edits_are_accepted(plan, check):
    document = json.loads(plan.to_json())
    assert check(document) == plan
    del document["regions"][ATTENTION + "o_proj"]
    for name in ("gate_proj", "up_proj", "down_proj"):
        entry(document, f"{MLP}{name}.weight")["ranges"] = [[[0, 10], [90, 96]], [[10, 90]]]
    assert check(document).sharded_fraction == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (MLP + "up_proj.weight", {"style": "row"}, "up_proj.weight row-parallel.* so it is a column"),
        (MLP + "up_proj.weight", {"style": "row", "axis": 1, "ranges": [[[0, 32]], [[32, 64]]]}, "row-parallel"),
        (MLP + "down_proj.weight", {"style": "column"}, "may only feed a row"),
        (MLP + "up_proj.weight", {"ranges": [[[48, 96]], [[0, 48]]]}, "wrong in its region .*1.mlp.* differs"),
        (MLP + "down_proj.weight", {"ranges": [[[0, 48]], [[47, 95]]]}, "index 47 .* to 2 ranks"),
        (ATTENTION + "k_proj.weight", {"ranges": [[[0, 16]], [[0, 16]]]}, "wrong in its region .*1.self_attn"),
        (ATTENTION + "q_proj.weight", {"ranges": [[[0, 24]], [[24, 64]]]}, "rank 0 raises"),
        (ATTENTION + "o_proj.weight", {"axis": 0}, "on axis 0, and not on 1"),
        (ATTENTION + "o_proj.bias", {"style": "sliced", "axis": 0, "ranges": [[[0, 64]], [[0, 64]]]}, "differs"),
        ("lm_head.weight", {"ranges": [[[0, 7]], [[7, 101]]]}, "is tied to"),
        (MLP + "up_proj.weight", {"style": "colwise"}, "The styles are column, row"),
        (MLP + "up_proj.weight", {"ranges": [[[0, 48]], [[48, 97]]]}, "end of a range .* 97"),
        (MLP + "up_proj.weight", {"ranges": [[[0, 96]]]}, "each of 2 ranks"),
        (MLP + "up_proj.weight", {"range": []}, "unknown key"),
    ],
)
def test_a_wrong_edit_says_what_is_wrong(name, change, message, plan, check):
    document = json.loads(plan.to_json())
    entry(document, name).update(change)
    with pytest.raises(sw.ShardwiseError, match=message):
        check(document)


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 1,}', "not valid JSON"), ('{"version": 2}', "version"), ("[]", "format")]
)
def test_what_is_no_plan(text, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.Plan.from_json(text)


def test_a_plan_for_another_model(check):
    with pytest.raises(sw.ShardwiseError, match="for another model"):
        check(sw.plan(tiny(intermediate_size=80), tp=2))


@pytest.mark.exhaustive
def test_a_70b_config_without_weights(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    plan = sw.plan(tmp_path, tp=3, model_class="AutoModelForCausalLM")
    assert plan.sharded_fraction == 1
    assert plan.bytes_per_rank == pytest.approx([70.55e9 * 2 / 3] * 3, rel=0.01)
