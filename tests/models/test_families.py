"""Every family and every config switch gives transformers' answers, through real ranks."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2CLS

import shardwise as sw
from shardwise.models.families.registry import FAMILIES
from support.models import (
    PROMPT,
    as_table,
    assert_close,
    assert_folder_matches,
    assert_matches,
    edit_json,
    logits_of,
    saved,
    tiny,
)
from support.switches import SWITCHES, rope

BACKENDS = ["cpu", "reference"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep("2-cpu|^llama-|^gpt2-")
def test_family(family, tp, backend, tmp_path):
    model = tiny(family)
    assert_folder_matches(saved(model, tmp_path), model, tp=tp, backend=backend)


# transformers 5.17 ignores swiglu_alpha, always chunks Llama 4's attention, and normalizes across Mamba's groups.
IS_LACKING = {
    "gpt-oss-unbiased": lambda model: model.model.layers[0].mlp.experts.alpha != model.config.swiglu_alpha,
    "llama4-bare": lambda model: "chunked_attention" in model.config.layer_types,
    "granite-hybrid-dense": lambda model: not any(hasattr(each, "group_size") for each in model.modules()),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("switches", SWITCHES)
def test_config_switches(switches, backend, tmp_path):
    family, changes = SWITCHES[switches]
    model = tiny(family, **changes)
    if switches in IS_LACKING and IS_LACKING[switches](model):
        pytest.skip("this version of transformers lacks the setting")
    assert_folder_matches(saved(model, tmp_path), model, backend=backend)


@pytest.mark.parametrize("activation", ACT2CLS)
def test_every_activation_of_transformers(activation, tmp_path):
    model = tiny(hidden_act=activation).float()
    with torch.no_grad():
        for layer in model.model.layers:  # reach the clipped and saturated parts too
            layer.mlp.gate_proj.weight *= 6
    assert_folder_matches(saved(model, tmp_path), model)


@pytest.mark.parametrize(
    ("family", "changes", "tp"),
    [
        *[("qwen2", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1}, tp) for tp in (2, 3)],
        *[
            ("llama", {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": kv_heads}, tp)
            for kv_heads, tp in [(2, 4), (3, 2), (3, 4), (6, 2)]
        ],
        ("llama", {"intermediate_size": 65, "attention_bias": True, "mlp_bias": True}, 3),
        ("bloom", {"hidden_size": 48, "n_head": 6}, 4),
    ],
)
def test_sizes_that_do_not_divide(family, changes, tp, tmp_path):
    model = tiny(family, **changes)
    assert_folder_matches(saved(model, tmp_path), model, tp=tp)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "phi3"])
def test_a_rank_may_hold_nothing(family, backend, tmp_path):
    model = tiny(family)
    assert_folder_matches(saved(model, tmp_path), model, shares=[1e-4, 1], backend=backend)


def test_more_ranks_than_heads(llama, llama_folder):
    assert_folder_matches(llama_folder, llama, tp=5)


@pytest.mark.parametrize("tp", [2, 3])
def test_padding_of_the_vocabulary_never_wins(tp, tmp_path):
    model = tiny("gptj")
    model.lm_head.bias.data.fill_(-50)
    with sw.LLM(saved(model, tmp_path), tp=tp) as llm:
        assert_matches(llm, model)
        samples = llm.generate(PROMPT, n=20, max_tokens=50, temperature=5, seed=0)
        assert {token for out in samples for token in out.token_ids} == set(range(101))


@pytest.mark.parametrize("backend", BACKENDS)
def test_window_at_its_edges_in_small_chunks(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 5)
    model = tiny("mistral", sliding_window=8)
    with sw.LLM(saved(model, tmp_path), tp=2, backend=backend) as llm:
        for length in (6, 7, 8, 9, 20):
            assert_matches(llm, model, PROMPT[:length], new_tokens=24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("family", "backend"), [*((family, "cpu") for family in FAMILIES), ("mixtral", "reference"), ("gpt2", "reference")]
)
@pytest.mark.sweep("^(llama|mixtral|gpt2|gemma2|qwen3_5_text|gpt_oss|deepseek_v3)-")
def test_16_bits_are_as_close_to_float32_as_transformers(family, backend, dtype, tmp_path):
    folder = saved(tiny(family).to(dtype), tmp_path)
    options = {"experts_implementation": "eager"}
    if family == "gemma2":  # the default attention of transformers 5.17 drops its soft cap
        options["attn_implementation"] = "eager"
    exact, theirs = (
        logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=each, **options), PROMPT)
        for each in (torch.float32, dtype)
    )
    with sw.LLM(folder, tp=2, backend=backend) as llm:
        assert 0 < (llm.logits(PROMPT) - exact).abs().mean() <= 1.2 * (theirs - exact).abs().mean()
        held = sum(rank.weight_bytes for rank in llm.ranks)
    assert held < 1.15 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "no_such_family"}, "no_such_family"),
        ("llama", rope("no_such_kind", factor=2.0), "no_such_kind"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "no_such_function"}, "no_such_function"),
        ("llama", {"num_key_value_heads": 3}, "3 KV heads"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"n_head": 5}, "c_proj|n_head|heads"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(family, changes, named, tmp_path):
    edit_json(saved(tiny(family), tmp_path) / "config.json", **changes)
    with pytest.raises(sw.ShardwiseError, match=named):
        sw.LLM(tmp_path)


LONGROPE = rope("longrope", short_factor=[1.5] * 8, long_factor=[3.0] * 8, original_max_position_embeddings=256)
OWN_CODE = {
    "add_cross_attention": ("gpt2", {"add_cross_attention": True}),
    "longrope": ("llama", LONGROPE),
    "proportional": ("qwen3", rope("proportional", partial_rotary_factor=0.5)),
}


@pytest.mark.parametrize(
    "setting",
    [
        "longrope",
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in sorted(OWN_CODE.keys() - {"longrope"})),
    ],
)
def test_a_setting_that_the_fast_decoder_lacks_runs_on_the_models_own_code(setting, tmp_path, caplog):
    model = tiny(OWN_CODE[setting][0], **OWN_CODE[setting][1])
    assert_folder_matches(saved(model, tmp_path), model)
    assert setting in caplog.text
    if setting == "longrope":
        with pytest.raises(ValueError, match=r"kv_dtype.*own cache"):
            sw.LLM(tmp_path, kv_dtype="int8")


def test_dynamic_rope_is_fast_up_to_its_length_and_keeps_requests_apart_beyond(tmp_path, caplog):
    model = tiny(max_position_embeddings=24, **rope("dynamic", factor=4.0))
    with sw.LLM(saved(model, tmp_path), tp=2) as llm:
        assert_matches(llm, model, new_tokens=3)
    assert "own code" not in caplog.text
    prompts = [(PROMPT * 3)[:length] for length in (60, 30, 21)]
    with sw.LLM(tmp_path, tp=2, max_context=96) as llm:
        for prompt, out in zip(prompts, llm.generate(prompts, max_tokens=8, logprobs=101), strict=True):
            fresh = copy.deepcopy(model)
            alone = fresh.generate(
                torch.tensor([prompt]), max_new_tokens=8, output_logits=True, return_dict_in_generate=True
            )
            assert_close(as_table(out.logprobs), torch.cat(alone.logits).log_softmax(-1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_longrope_changes_every_position_once_the_sequence_is_long(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 20)  # a long prompt starts with short chunks
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    model = tiny("phi3", original_max_position_embeddings=40, **rope("longrope", **factors))
    prompts = [(PROMPT * 3)[:length] for length in (20, 35, 40, 41, 60)]  # these share their first blocks
    with sw.LLM(saved(model, tmp_path), tp=2, backend=backend) as llm:
        for prompt, out in zip(prompts, llm.generate(prompts, max_tokens=10, logprobs=101), strict=True):
            assert_close(llm.logits(prompt), logits_of(model, prompt))
            steps = [logits_of(model, prompt + out.token_ids[:step])[-1] for step in range(10)]
            assert_close(as_table(out.logprobs), torch.stack(steps).log_softmax(-1))


def test_rotary_overrides_where_layers_have_their_own(tmp_path):
    full = {"rope_type": "linear", "factor": 3.0, "rope_theta": 70.0}
    saved(tiny("gemma3_text"), tmp_path)
    model = tiny("gemma3_text", rope_parameters={"full_attention": dict(full)})
    assert_folder_matches(tmp_path, model, config_overrides={"rope_parameters": {"full_attention": full}})
    with pytest.raises(ValueError, match="by layer type"):
        sw.LLM(tmp_path, config_overrides={"rope_theta": 70.0})
