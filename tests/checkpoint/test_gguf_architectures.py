"""The GGUF file of each architecture gives the answers of transformers holding the same values."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.models.families.mtp import match_mtp
from shardwise.models.families.registry import describe
from shardwise.tensors.sources import whole
from support.gguf_cases import CASES, FULL, LINEAR, mixed, tiny_case
from support.gguf_files import converted, fused, write
from support.models import assert_folder_matches, assert_matches


def opened(path):
    source = ModelSource(str(path))
    config = source.read_config({})
    return config, read_catalog(source, config)


def values_of(catalog):
    return {name: tensor.read(whole(tensor.shape)) for name, tensor in catalog.items()}


@pytest.mark.parametrize("case", CASES)
def test_architecture(case, tmp_path, caplog):
    metadata, tensors, model = converted(tiny_case(case), mixed)
    assert_folder_matches(write(tmp_path / "model.gguf", metadata, tensors), model, tp=3, dtype="float32")
    assert "become int8" not in caplog.text


@pytest.mark.sweep("gpt_oss")
@pytest.mark.parametrize("case", ["gpt_oss", "qwen3_5_text", "qwen3_next", "deepseek_v3", "gemma4_text"])
def test_saved_as_a_folder(case, tmp_path):
    metadata, tensors, model = converted(tiny_case(case), mixed)
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), tp=2, dtype="float32") as llm:
        llm.save(tmp_path / "saved")
    assert_folder_matches(tmp_path / "saved", model, tp=1)


def test_mxfp4_is_held_at_its_own_size(tmp_path):
    metadata, tensors, _ = converted(tiny_case("gpt_oss"), lambda name: "MXFP4" if "_exps" in name else "Q8_0")
    _, catalog = opened(write(tmp_path / "model.gguf", metadata, tensors))
    experts = [tensor for name, tensor in catalog.items() if ".experts." in name and name.endswith("weight")]
    assert {tensor.quant_format.block_bytes for tensor in experts} == {17}


@pytest.mark.parametrize(
    ("case", "fusions"),
    [
        ("llama", [("attn_qkv", "attn_q", "attn_k", "attn_v")]),
        (
            "qwen3_next",
            [("attn_qkv", "attn_q", "attn_k", "attn_v"), ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")],
        ),
        ("qwen3_5_text", [("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]),
    ],
)
def test_tensors_that_the_converter_fused(case, fusions, tmp_path):
    metadata, tensors, _ = converted(tiny_case(case), lambda name: "Q8_0")
    _, expected = opened(write(tmp_path / "apart.gguf", metadata, tensors))
    for fusion in fusions:
        count, tensors = len(tensors), fused(tensors, *fusion)
        assert len(tensors) < count
    _, catalog = opened(write(tmp_path / "fused.gguf", metadata, tensors))
    np.testing.assert_equal(values_of(catalog), values_of(expected))


@pytest.mark.parametrize(
    ("case", "changes", "name"),
    [
        ("qwen3_next", {}, "in_proj_qkvz"),  # from two types
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "out_proj"),  # a block spans two heads
    ],
)
def test_blocks_that_cannot_be_kept_become_int8_with_a_notice(case, changes, name, tmp_path, caplog):
    model = tiny_case(case, **changes)
    metadata, tensors, model = converted(model, lambda each: "Q8_0" if "attn_gate" in each else "Q4_0")
    name = f"model.layers.0.linear_attn.{name}.weight"
    tensor, expected = opened(write(tmp_path / "model.gguf", metadata, tensors))[1][name], model.state_dict()[name]
    assert tensor.dtype == "int8"
    np.testing.assert_allclose(tensor.read(whole(tensor.shape)), expected, atol=float(expected.abs().max()) / 150)
    assert "Tensors of model.gguf that are Q4_0 become int8" in caplog.text


@pytest.mark.parametrize(
    ("case", "changes", "offset"), [("qwen3_5_text", {"layer_types": [LINEAR, FULL, FULL]}, 1), ("glm4_moe", {}, 0)]
)
def test_the_last_block_only_drafts(case, changes, offset, tmp_path):
    metadata, tensors, model = converted(tiny_case(case, num_hidden_layers=3, **changes), mixed)
    generator = np.random.default_rng(0)
    shapes = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,), "shared_head_norm": (64,)}
    own = {name: generator.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors |= {f"blk.2.nextn.{name}.weight": each + offset * (each.ndim == 1) for name, each in own.items()}
    metadata[f"{metadata['general.architecture']}.nextn_predict_layers"] = 1
    path, layer = write(tmp_path / "model.gguf", metadata, tensors), model.model.layers.pop(2)

    config, catalog = opened(path)
    head, found = match_mtp(describe(config), catalog)
    norms = head.eagle.embedding_norm, head.eagle.feature_norm, head.final_norm
    expected = dict(zip((each.weight for each in (head.eagle.fusion, *norms)), own.values(), strict=True))
    expected["model.layers.1.input_layernorm.weight"] = layer.input_layernorm.weight.detach()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].read(whole(values.shape)), values, atol=1e-6)
    with sw.LLM(path, tp=2, dtype="float32", draft="mtp") as llm:
        assert_matches(llm, model)


@pytest.mark.parametrize(
    ("architecture", "case"), [("qwen2vl", "qwen2"), ("qwen3vl", "qwen3"), ("qwen3vlmoe", "qwen3_moe")]
)
def test_a_vision_model_is_its_text_model(architecture, case, tmp_path):
    metadata, tensors, _ = converted(tiny_case(case))
    expected, _ = opened(write(tmp_path / "text.gguf", metadata, tensors))
    keys = {f"{architecture}.{key.partition('.')[2]}": value for key, value in metadata.items() if "general" not in key}
    keys |= {f"{architecture}.rope.dimension_sections": [4, 2, 2, 0], f"{architecture}.n_deepstack_layers": 3}
    config, _ = opened(write(tmp_path / "vision.gguf", keys | {"general.architecture": architecture}, tensors))
    assert config == expected


@pytest.mark.parametrize(
    ("case", "keys", "changes", "named"),
    [
        ("deepseek_v3", {}, {"blk.1.exp_probs_b.bias": None}, "DeepSeek V2"),
        ("glm4_moe", {"expert_gating_func": 1}, {}, "expert_gating_func = 1"),
        ("gemma4_text", {}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "not Gemma 4's"),
        ("lfm2", {"attention.sliding_window": 9}, {}, "sliding_window"),
        ("qwen3_5_text", {"ssm.time_step_rank": 4}, {}, "do not fit its metadata.*not whole heads"),
        ("gpt_oss", {}, {"blk.0.ffn_up_exps.scale": np.ones(5, np.float32)}, "ffn_up_exps.scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(case, keys, changes, named, tmp_path):
    metadata, tensors, _ = converted(tiny_case(case))
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    tensors = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    with pytest.raises(sw.ShardwiseError, match=named):
        sw.LLM(write(tmp_path / "model.gguf", metadata, tensors))


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)])
def test_the_first_mistral_has_the_window_that_its_files_leave_out(base, window, tmp_path):
    sizes = {"block_count": 32, "context_length": 32768, "embedding_length": 4096, "feed_forward_length": 14336}
    attention = {"head_count": 32, "head_count_kv": 8, "layer_norm_rms_epsilon": 1e-5}
    keys = sizes | {f"attention.{key}": each for key, each in attention.items()} | {"rope.freq_base": base}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": each for key, each in keys.items()}
    path = write(tmp_path / "model.gguf", metadata, {"token_embd.weight": np.zeros((8, 4096), np.float32)})
    assert {each.window for each in describe(ModelSource(str(path)).read_config({})).mixers.values()} == {window}
