"""Quantized checkpoints: every layout as a tensor, and whole models through real ranks."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.checkpoint.safetensors_file import list_tensors
from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.frontend.llm import engine_of
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.methods.registry import reader_for
from shardwise.tensors.sources import whole
from support.models import PROMPT, assert_folder_matches, assert_matches, edit_json, logits_of, tiny
from support.published import in_layers, parts_of, publish, stack_parts


def compressed(layout, kind, bits, strategy, **weights):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, "strategy": strategy, **weights}}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": {"group_0": group}}


def for_embeddings_too(settings):
    group = settings["config_groups"]["group_0"] | {"targets": ["Linear", "Embedding"]}
    return settings | {"config_groups": {"group_0": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
ACT_ORDER = GPTQ | {"desc_act": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
PACKED = compressed("pack", "int", 4, "group", group_size=32, symmetric=False)
SHUFFLED = compressed("pack", "int", 4, "group", group_size=16, symmetric=False, actorder="group")
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
MXFP4 = {"quant_method": "mxfp4"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
COMPRESSED_NVFP4 = compressed("nvfp4-pack", "float", 4, "tensor_group", group_size=16)
LAYOUTS = {
    "gptq": GPTQ,
    "gptq-symmetric": GPTQ | {"sym": True},
    "gptq-v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq-borrowing": GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    "gptq-8-act-order": ACT_ORDER | {"bits": 8, "group_size": 64},
    "gptq-one-group": ACT_ORDER | {"group_size": -1},
    "awq": AWQ,
    "awq-one-group": AWQ | {"group_size": -1},
    "fp8-blocks": BLOCKS | {"weight_block_size": [16, 64]},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-channel": {"quant_method": "fbgemm_fp8"},
    "packed": PACKED,
    "packed-act-order": SHUFFLED,
    "packed-8-channel": compressed("pack", "int", 8, "channel", symmetric=False),
    "packed-tensor": compressed("pack", "int", 4, "tensor", symmetric=False),
    "packed-symmetric": compressed("pack", "int", 4, "group", group_size=32),
    "int-channel": compressed("int", "int", 8, "channel"),
    "int-tensor": compressed("int", "int", 8, "tensor", symmetric=False),
    "int-4-group": compressed("int", "int", 4, "group", group_size=32, symmetric=False),
    "float-tensor": compressed("float", "float", 8, "tensor"),
    "float-block": compressed("float", "float", 8, "block", block_structure=[16, 64]),
    "fp8-ue8m0": BLOCKS | {"fmt": "float8_e4m3fn", "scale_fmt": "ue8m0", "weight_block_size": [16, 64]},
    "fp8-mistral": BLOCKS | {"activation_scheme": "static", "weight_block_size": None},
    "mxfp8": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "compressed-nvfp4": COMPRESSED_NVFP4,
    "compressed-mxfp4": compressed("mxfp4-pack", "float", 4, "group", group_size=32),
    "modelopt-nvfp4": NVFP4,
    "modelopt-mxfp4": NVFP4 | {"quant_algo": "MXFP4", "group_size": 32},
    "modelopt-fp8": NVFP4 | {"quant_algo": "FP8"},
    "modelopt-fp8-blocks": NVFP4 | {"quant_algo": "FP8_PB_WO", "group_size": 32},
    "modelopt-mxfp8": NVFP4 | {"quant_algo": "MXFP8"},
    "auto-round": AUTO_ROUND,
    "auto-round-own": AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
    "auto-round-awq": AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False},
    "auto-round-nvfp4": AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "group_size": 16},
}
WEIGHT = 0.1 * torch.randn(40, 160, generator=torch.Generator().manual_seed(0))


def read(tensors, settings, folder):
    save_file(tensors, folder / "parts")
    return reader_for(SimpleNamespace(quantization_config=settings)).assemble(list_tensors(folder / "parts"))


def values_of(tensor):
    return torch.from_numpy(tensor.read(whole(tensor.shape)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_slice_has_the_stored_values(layout, tmp_path):
    parts, values = parts_of("m", WEIGHT, LAYOUTS[layout])
    [(name, tensor)] = pickle.loads(pickle.dumps(read(parts, LAYOUTS[layout], tmp_path))).items()
    assert name == "m.weight"
    assert torch.equal(values_of(tensor), values)
    for rows, columns in [([(21, 39), (3, 10)], [(5, 70), (99, 160)]), ([(9, 9)], [(0, 64)]), ([(0, 8)], [(7, 7)])]:
        selection = [tuple(range(*run) for run in runs) for runs in (rows, columns)]
        indices = np.ix_(*(np.array([i for run in runs for i in run], int) for runs in selection))
        np.testing.assert_array_equal(tensor.read(selection), values.numpy()[indices])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "layout", ["mxfp4", "fp8-blocks", "fp8-mistral", "fp8-ue8m0", "modelopt-nvfp4", "modelopt-fp8"]
)
def test_a_stack_gives_any_outputs_of_each_expert(layout, transposed, tmp_path):
    settings, transposed = LAYOUTS.get(layout, MXFP4), transposed or layout == "mxfp4"
    if transposed and "weight_block_size" in settings and settings["weight_block_size"]:
        settings = settings | {"weight_block_size": [32, 32]}
    stack = torch.stack([WEIGHT[:, :96], WEIGHT[:, 64:], 3 * WEIGHT[:, 32:128]])
    parts, values = stack_parts("e.gate_up_proj", stack.mT if transposed else stack, settings, transposed)
    [(name, stored)] = read(parts, settings, tmp_path).items()
    assert (name, stored.shape) == ("e.gate_up_proj", values.shape)
    for index, rows in enumerate([range(40), range(1, 40, 2), range(20, 40)]):
        part = pickle.loads(pickle.dumps(stored.part(index, rows, transposed)))
        expected = (values.mT if transposed else values)[index, rows]
        assert torch.equal(values_of(part), expected)
        np.testing.assert_array_equal(part.read([(range(3, 9),), (range(40, 96),)]), expected[3:9, 40:])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("table", "error"), [("nf4", 0.003), ("fp4", 1e-6), (None, 1e-6)])
def test_bitsandbytes_with_blocks_that_go_on_in_the_next_row(table, error, nested, tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": bool(table), "bnb_4bit_use_double_quant": nested}
    settings["bnb_4bit_quant_type"] = table
    parts, values = parts_of("m", WEIGHT.repeat(4, 1) * torch.rand(160, 1), settings)
    [(name, tensor)] = pickle.loads(pickle.dumps(read(parts, settings, tmp_path))).items()
    assert name == "m.weight"
    assert (values_of(tensor) - values).abs().max() <= error * values.abs().max()
    rows, columns = (range(101, 150), range(3, 9)), (range(37, 131),)
    np.testing.assert_array_equal(tensor.read([rows, columns]), values_of(tensor)[[*rows[0], *rows[1]], 37:131])


def test_nvfp4_whose_last_block_has_one_half(tmp_path):
    parts, values = parts_of("m", WEIGHT[:, :48], NVFP4)
    assert torch.equal(values_of(read(parts, NVFP4, tmp_path)["m.weight"]), values)


def test_symmetric_gptq_holds_no_zeros(tmp_path):
    settings = LAYOUTS["gptq-symmetric"]
    assert not read(parts_of("m", WEIGHT, settings)[0], settings, tmp_path)["m.weight"].quant_format.has_zeros


def test_modules_with_settings_of_their_own(tmp_path):
    wide = compressed("pack", "int", 8, "channel")
    groups = PACKED["config_groups"] | {"other": wide["config_groups"]["group_0"] | {"targets": ["re:.*down"]}}
    floats = COMPRESSED_NVFP4["config_groups"] | {"other": LAYOUTS["float-block"]["config_groups"]["group_0"]}
    layers, narrow = {"m.up": NVFP4, "m.down": {"quant_algo": "FP8"}}, {"bits": 8, "group_size": 16}
    for usual, own, stated in [
        (GPTQ, GPTQ | {"bits": 8}, GPTQ | {"dynamic": {"-:.*gate": {}, "+:.*down": {"bits": 8}}}),
        (PACKED, wide, PACKED | {"config_groups": groups, "format": "mixed-precision"}),
        (COMPRESSED_NVFP4, LAYOUTS["float-block"], COMPRESSED_NVFP4 | {"config_groups": floats}),
        (NVFP4, LAYOUTS["modelopt-fp8"], NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}),
        (AUTO_ROUND, AUTO_ROUND | narrow, AUTO_ROUND | {"extra_config": {"x.down": narrow, "gate": {"bits": 16}}}),
    ]:
        (up, up_values), (down, down_values) = parts_of("m.up", WEIGHT, usual), parts_of("m.down", WEIGHT, own)
        catalog = read(up | down, stated, tmp_path)
        assert torch.equal(values_of(catalog["m.up.weight"]), up_values)
        assert torch.equal(values_of(catalog["m.down.weight"]), down_values)


@pytest.mark.parametrize(
    ("settings", "part", "damage"),
    [
        (ACT_ORDER, "g_idx", lambda groups: groups + 1),
        (ACT_ORDER, "g_idx", lambda groups: groups - 1),
        (ACT_ORDER, "g_idx", torch.zeros_like),
        (ACT_ORDER, "g_idx", lambda groups: groups[:-1]),
        (ACT_ORDER, "g_idx", None),
        (GPTQ, "scales", lambda scales: scales[:-1]),
        (GPTQ, "qzeros", None),
        (GPTQ, "qweight", lambda words: words.short()),
        (GPTQ, "qweight", torch.flatten),
        (GPTQ, "weight", lambda _: WEIGHT),
        (GPTQ | {"sym": True}, "qzeros", lambda words: words + 0x11111111),
        (AWQ, "qzeros", lambda words: words[:, :-1]),
        (BLOCKS, "weight_scale_inv", lambda scales: scales.T),
        (BLOCKS, "weight_scale_inv", lambda scales: scales.to(torch.int8)),
        (NVFP4, "weight_scale", lambda scales: (-scales.float()).to(scales.dtype)),
        (NVFP4, "weight_scale", lambda scales: scales[:, ::2]),
        (NVFP4, "weight_scale", lambda scales: scales.view(torch.uint8)),
        (NVFP4, "weight_scale_2", None),
        (NVFP4, "weight_scale_2", lambda scale: scale.repeat(2)),
        (MXFP4, "weight_scale", lambda scales: scales | 255),
        (BLOCKS, "weight", lambda codes: codes.to(torch.float8_e5m2)),
        (BLOCKS, "weight", lambda codes: (codes.view(torch.uint8) | 127).view(codes.dtype)),
        (PACKED, "weight_zero_point", None),
        (PACKED, "weight_packed", lambda words: words.repeat(1, 2)),
        (SHUFFLED, "weight_g_idx", lambda groups: torch.full_like(groups, -1)),
        (LAYOUTS["int-channel"], "weight_zero_point", lambda _: torch.ones(40, 1, dtype=torch.int8)),
        (LAYOUTS["int-channel"], "weight", lambda codes: codes.half()),
    ],
)
def test_a_damaged_part_is_named(settings, part, damage, tmp_path):
    parts, _ = parts_of("m", WEIGHT, settings)
    sound = parts.pop(f"m.{part}", None)
    with pytest.raises(sw.ShardwiseError, match=rf"m\.{part}\b"):
        values_of(
            read(parts | ({f"m.{part}": damage(sound).contiguous()} if damage else {}), settings, tmp_path)["m.weight"]
        )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"bits": 4.0}, "bits 4.0"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"(": {}}}, "not valid"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"adapter": {"rank": 8}}, "adapter"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS | {"weight_block_size": [128]}, "weight_block_size"),
        (PACKED | {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NVFP4 | {"group_size": 32}, "group_size 32"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx"),
        (AUTO_ROUND | {"extra_config": {"m": {"bits": 2}}}, "bits 2"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (PACKED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("pack", "int", 2, "channel"), "num_bits 2"),
        (compressed("float", "float", 8, "tensor_group"), "tensor_group"),
    ],
)
def test_other_settings_are_refused_by_name(settings, named):
    with pytest.raises(sw.ShardwiseError, match=named):
        reader_for(SimpleNamespace(quantization_config=settings))


@pytest.mark.parametrize("settings", [GPTQ, AWQ, ACT_ORDER], ids=["gptq", "awq", "act-order"])
@pytest.mark.parametrize(("hidden", "group"), [(128, 32), (64, 64)])
def test_groups_that_dont_divide_among_the_ranks(settings, hidden, group, tmp_path):
    model = publish(tiny(hidden_size=hidden), tmp_path, settings | {"group_size": group})
    assert_folder_matches(tmp_path, model)


@pytest.mark.parametrize("inner", [384, 320])
def test_fp8_blocks_that_the_ranks_cut(inner, tmp_path):
    assert_folder_matches(tmp_path, publish(tiny(hidden_size=256, intermediate_size=inner), tmp_path, BLOCKS))


def everything(name):
    return True


@pytest.mark.parametrize(
    ("family", "changes", "settings", "chosen", "options"),
    [
        ("gpt2", {}, ACT_ORDER | {"bits": 8}, in_layers, {"tp": 3}),
        ("phi3", {}, AWQ | {"group_size": 16}, in_layers, {"tp": 4}),
        ("llama", {}, ACT_ORDER, lambda name: name.endswith(("gate_proj", "k_proj")), {"tp": 5}),
        ("llama", {}, ACT_ORDER, in_layers, {"backend": "reference"}),
        ("mixtral", {}, for_embeddings_too(SHUFFLED), everything, {"tp": 3}),
        ("opt", {"word_embed_proj_dim": 24}, for_embeddings_too(SHUFFLED), everything, {}),
        ("gpt_neox", {}, LAYOUTS["float-block"], in_layers, {"tp": 3}),
    ],
    ids=["transposed", "fused", "some", "reference", "routers-and-tables", "tied-and-narrow", "by-head"],
)
def test_matrices_in_any_place(family, changes, settings, chosen, options, tmp_path):
    assert_folder_matches(tmp_path, publish(tiny(family, **changes), tmp_path, settings, chosen), **options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (NVFP4, {"tp": 3}),
        (LAYOUTS["compressed-mxfp4"], {"tp": 2}),
        pytest.param(COMPRESSED_NVFP4, {"backend": "reference"}, marks=pytest.mark.exhaustive),
    ],
    ids=["nvfp4", "mxfp4", "reference"],
)
def test_fp4_is_held_at_its_own_size_and_saved(settings, options, tmp_path):
    model = publish(tiny(intermediate_size=160), tmp_path / "published", settings, everything)
    with sw.LLM(tmp_path / "published", **{"tp": 2} | options) as llm:
        assert_matches(llm, model)
        llm.save(tmp_path / "saved")
    sizes = [(tmp_path / each / "model.safetensors").stat().st_size for each in ("published", "saved")]
    assert sizes[1] < 1.3 * sizes[0]
    assert_folder_matches(tmp_path / "saved", model, tp=1)


def test_quantize_rounds_what_an_fp4_checkpoint_left(tmp_path):
    publish(tiny(intermediate_size=160), tmp_path, NVFP4, lambda name: ".mlp." in name)
    config = ModelConfig(tmp_path, Options(quantize="int8"), Host())
    formats = config.lay_out(config.fetch_weights()).quant_formats
    assert {(".mlp." in name, each.kind) for name, each in formats.items()} == {(True, "nvfp4"), (False, "int8")}


@pytest.mark.parametrize(
    ("config", "other_file", "kinds"),
    [
        ({}, {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}, ["nvfp4"]),
        ({}, {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, []),
        ({"quantization_config": {"quant_algo": "FP8"}}, {}, ["fp8"]),
        ({"text_config": {"quantization_config": AWQ}}, {}, ["int4"]),
    ],
)
def test_settings_in_other_places(config, other_file, kinds, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(other_file))
    assert list(reader_for(ModelSource(str(tmp_path)).read_config({})).kinds) == kinds


def test_an_early_autogptq_folder(tmp_path):
    model, file = publish(tiny(), tmp_path, ACT_ORDER), tmp_path / "gptq_model-4bit-32g.safetensors"
    edit_json(tmp_path / "config.json", quantization_config=None)
    settings = {name: value for name, value in ACT_ORDER.items() if name != "quant_method"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    tensors, bias = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn.q_proj.bias"
    save_file(tensors | {bias: torch.zeros(64)}, file)
    assert_folder_matches(tmp_path, model)
    save_file(tensors | {bias: torch.ones(64)}, file)
    with pytest.raises(sw.ShardwiseError, match=bias):
        sw.LLM(tmp_path)


def test_the_dtype_where_the_config_states_none(tmp_path):
    for chosen, dtype in [(in_layers, "float32"), (everything, "bfloat16")]:
        expected = logits_of(publish(tiny(), tmp_path, for_embeddings_too(SHUFFLED), chosen), PROMPT)
        edit_json(tmp_path / "config.json", dtype=None)
        with sw.LLM(tmp_path, tp=2) as llm:
            assert engine_of(llm).info.dtype == dtype
            assert (llm.logits(PROMPT) - expected).norm() / expected.norm() < 0.04
