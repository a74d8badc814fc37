"""Mixtures of experts: whole on a rank, in each layout of a checkpoint, under adapters, and saved."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.adapters import trained
from support.cuda import BACKENDS, on_ranks
from support.models import PROMPT, assert_close, assert_folder_matches, assert_matches, logits_of, saved, tiny

pytestmark = pytest.mark.slow
MIXTURES = ["qwen2_moe", "glm4_moe", "minimax_m2", "gpt_oss", "llama4_text"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def reopened(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.sweep("^(gpt_oss|llama4_text|glm4_moe)-cpu")
def test_stacks_open_whole_on_each_rank_and_are_saved_for_transformers(family, backend, tmp_path):
    model = tiny(family)
    folder = saved(model, tmp_path / "stacked", save_original_format=False)
    with sw.LLM(folder, tp=3, backend=backend, expert_parallel=True) as llm:
        assert_matches(llm, model, new_tokens=3)
        llm.save(tmp_path / "saved")
    assert_close(logits_of(reopened(tmp_path / "saved"), PROMPT), logits_of(model, PROMPT), 1e-6)


@pytest.mark.exhaustive
def test_a_tensor_for_each_expert_where_transformers_has_only_stacks(tmp_path):
    model = tiny("llama4_text")
    tensors = load_file(file := saved(model, tmp_path) / "model.safetensors")
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        module, stack = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = rows.contiguous()
    save_file(tensors, file)
    assert_folder_matches(tmp_path, model)


ADAPTERS = {
    "stacks": ("llama4_text", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "shared": ("llama4_text", {"target_modules": ["up_proj", "down_proj"], "lora_bias": True}),
    "copies": ("gpt_oss", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "router"]}),
    "all": ("qwen2_moe", {"target_modules": "all-linear"}),
    "by name": ("glm4_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "renamed": ("minimax_m2", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")  # PEFT's
@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.sweep("shared")
def test_adapters(case, tmp_path):
    family, settings = ADAPTERS[case]
    base = tiny(family)
    expected = trained(base, tmp_path / "adapter", peft.LoraConfig(r=3, **settings))
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=2) as llm:
        assert_matches(llm, expected, new_tokens=2)


def test_the_correction_bias_is_never_rounded(tmp_path):
    """Published ones are large beside their differences, which bfloat16 would lose."""
    model, name = tiny("glm4_moe"), "model.layers.1.mlp.gate.e_score_correction_bias"
    model.get_buffer(name).add_(20)
    with sw.LLM(saved(model, tmp_path / "model"), tp=1, dtype="bfloat16") as llm:
        llm.save(tmp_path / "saved")
    assert torch.equal(load_file(tmp_path / "saved/model.safetensors")[name], model.get_buffer(name))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float32_router_is_not_rounded(backend, tmp_path):
    """Its rows are equal in bfloat16, so any rounding changes the choice of experts."""
    model, name = tiny("glm4_moe").bfloat16().float(), "model.layers.1.mlp.gate.weight"
    gate = model.model.layers[1].mlp.gate
    gate.weight.data = gate.weight.data[:1] * (1 + 2e-4 * torch.arange(9.0)[:, None])
    gate.e_score_correction_bias.zero_()
    options = on_ranks(2) if backend == "cuda" else {"tp": 2, "backend": backend}
    with sw.LLM(saved(model, tmp_path / "model"), dtype="bfloat16", **options) as llm:
        assert_close(llm.logits(PROMPT[:6]), logits_of(model, PROMPT[:6]), 0.03)
        assert_close(llm.logits(PROMPT[:1]), logits_of(model, PROMPT[:1]), 0.03)
        llm.save(tmp_path / "saved")
    assert torch.equal(load_file(tmp_path / "saved/model.safetensors")[name], gate.weight)


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"n_group": 4}, "4 equal groups"), ({"topk_group": 4}, "topk_group"), ({"num_experts_per_tok": 7}, "per_tok")],
)
def test_impossible_groups_are_refused(changes, named, tmp_path):
    tiny("glm4_moe").config.save_pretrained(tmp_path)
    with pytest.raises(sw.ShardwiseError, match=named):
        sw.LLM(tmp_path, random_weights=True, config_overrides=changes)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "granitemoehybrid", "qwen3_5_moe_text"])
@pytest.mark.sweep("gpt_oss")
def test_load_opens_int8_experts_that_transformers_reads_only_as_stacks(family, tmp_path):
    with sw.LLM(saved(tiny(family), tmp_path / "model"), tp=1, quantize="int8") as llm:
        expected = llm.logits(PROMPT)
        llm.save(tmp_path / "int8")
    with sw.load(tmp_path / "int8", tp=2, dtype="float32") as handle:
        assert_close(handle(torch.tensor([PROMPT]), use_cache=False).logits[0], expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama4_text", "qwen2_moe"])
def test_an_int8_folder_of_the_models_own_code(family, tmp_path, monkeypatch):
    """As earlier releases saved it, with a quantized router or gate beside experts that are not."""
    monkeypatch.setattr("shardwise.autoshard.modules.matrices._is_router", lambda module: False)
    monkeypatch.setattr("shardwise.autoshard.modules.matrices._stacks", lambda module: ())
    with sw.load(saved(tiny(family), tmp_path / "model"), tp=1, quantize="int8", dtype="float32") as handle:
        expected = handle(torch.tensor([PROMPT])).logits[0]
        handle.save(tmp_path / "int8")
    with sw.LLM(tmp_path / "int8", tp=2) as llm:
        assert_close(llm.logits(PROMPT), expected)
