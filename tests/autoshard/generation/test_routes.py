"""Which route the check chooses for a model's own code."""

import json
from types import SimpleNamespace

import pytest

from shardwise.autoshard.generation import route_check
from shardwise.autoshard.generation.route_check import RouteCheck
from shardwise.autoshard.modules.skeleton import Skeleton
from shardwise.autoshard.runner.route import Route
from shardwise.checkpoint.meta_model import build_skeleton
from shardwise.errors import InvalidArgument
from support import zoo
from support.mixing import MixingConfig, MixingForCausalLM
from support.models import tiny, tiny_config


def mixing_model(mixing, **settings):
    return MixingForCausalLM(MixingConfig(**tiny_config("llama").to_diff_dict(), mixing=mixing, **settings))


def check_of(model, context=4096):
    return RouteCheck(Skeleton.of(model, "float32").module, context, takes_images=False)


@pytest.mark.parametrize(
    ("model_type", "kind", "obstacle"),
    [
        ("olmo2", "paged", ""),
        ("olmo_hybrid", "recurrent", ""),
        ("bart", "own_cache", "on packed tokens"),  # it counts its own positions
        ("mpt", "own_cache", "growing cache"),
        ("doge", "own_cache", "mask of its own"),
        ("hy_v4", "own_cache", "takes indices"),
        ("llama4_text", "own_cache", "cache's length"),  # which matters only after 8,192 tokens
        ("openai-gpt", "uncached", "returns no cache"),
    ],
)
def test_kinds(model_type, kind, obstacle):
    route = check_of(zoo.build(model_type), 448).route
    assert route.kind == kind and obstacle in route.obstacle and bool(obstacle) == bool(route.obstacle)
    assert Route.from_json(json.loads(json.dumps(route.to_json()))) == route


@pytest.mark.parametrize("mixing", ["shift", "far shift", "running mean", "faint", "large values"])
def test_mixing_outside_attention_rules_out_every_cache(mixing):
    assert check_of(mixing_model(mixing)).route.kind == "uncached"


def test_a_branch_on_the_length_rules_out_packing():
    assert "compares the number of its tokens with 300" in check_of(mixing_model("long prompts")).route.obstacle
    assert check_of(mixing_model("long prompts"), context=256).route.kind == "paged"


@pytest.mark.parametrize(
    ("mixing", "obstacle"),
    [
        ("long prompts, derived", "compares the number of its tokens with 3000"),
        ("late places", "computes with the tokens' places"),
        ("logarithm", "in a long step"),
        ("late logarithm", "seems to have max_context tokens"),
        ("late slope", "seems to have max_context tokens"),
        ("integer scan", "applies cumsum"),
    ],
)
def test_what_a_short_text_does_not_show(mixing, obstacle):
    assert obstacle in check_of(mixing_model(mixing)).route.obstacle


def test_a_scale_that_starts_past_the_context_allows_packing():
    assert check_of(mixing_model("late logarithm"), context=2048).route.kind == "paged"


def test_a_cache_argument_with_its_older_name():
    route = check_of(mixing_model("long prompts")).route
    assert (route.kind, route.cache_argument) == ("own_cache", "past_key_values")


def test_buffers_that_a_checkpoint_holds_are_not_random():
    model = zoo.build("minimax")  # its causal mask is one
    skeleton = build_skeleton(
        SimpleNamespace(name="", runs_own_code=lambda _: False), model.config, type(model), "float32"
    )
    assert RouteCheck(skeleton, 64, takes_images=False).route.kind == "recurrent"


def test_a_clamp_that_random_logits_never_reach():
    assert [check_of(mixing_model("none", logit_limit=each)).route.ends_with_head for each in (0, 1e4)] == [True, False]


def test_a_window_is_found_beyond_the_tokens_that_run():
    model = tiny("mistral", sliding_window=3000)
    assert {each.window for each in check_of(model).route.attention} == {3000}
    assert {each.window for each in check_of(model, context=3000).route.attention} == {None}


def test_frequencies_that_follow_the_longest_sequence():
    model = tiny(
        max_position_embeddings=1024, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    )
    assert check_of(model, context=1024).route.kind == "paged"
    assert "beside a sequence" in check_of(model, context=4096).route.obstacle


def test_a_deep_model_does_not_hide_a_fault_at_its_start():
    assert check_of(zoo.build("roberta", num_hidden_layers=24), 400).route.kind == "own_cache"


def test_only_a_text_with_padding_does_without_roberta_s_cache():
    assert [check_of(zoo.build(each), 400).route.uncached_tokens for each in ("roberta", "bart")] == [(0,), ()]


def test_layers_that_share_keys_cannot_be_cut_apart():
    check = check_of(tiny("gemma4_text"))
    layers = len(check.route.layers)
    with pytest.raises(InvalidArgument, match="cannot be cut into 2 stages"):
        check.cuts([range(layers - 1), range(layers - 1, layers)])


def test_the_verdict_is_kept(monkeypatch):
    model = zoo.build("olmo2", hidden_size=48)
    first = check_of(model).route
    monkeypatch.setattr(route_check, "Survey", None)
    assert check_of(model).route == first
    assert check_of(model, context=100).route.kind != "paged"
