"""LoRA on a quantized base, against PEFT in one process on the dequantized one."""

import copy

import peft
import pytest
import torch
from torch.nn import functional

import shardwise as sw
from shardwise import native
from shardwise.autoshard.modules import frozen_weight
from shardwise.autoshard.modules.frozen_weight import FrozenWeight, frozen_weights
from shardwise.distributed.lockstep import on_first_rank
from shardwise.global_tensor import full_tensor
from support import gguf_files
from support.adapters import perturbed
from support.finetuning import SGD, assert_same, batch_for, build, exported, step
from support.gguf_cases import CASES, mixed, tiny_case
from support.models import saved, tiny
from support.published import publish
from support.rounding import dequantized
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
PACKED = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}}
PUBLISHED = {
    "gptq": GPTQ,
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "nf4": NF4,
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 64]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": {"quant_method": "mxfp4"},
    "packed": {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": PACKED}},
}
WIDTHS = {"hidden_size": 96, "intermediate_size": 160}


def base_in(folder, family, kind):
    """What to load, its options, and the model that it stands for."""

    def write():
        folder.mkdir(parents=True)
        if kind == "gguf":
            metadata, tensors, whole = gguf_files.converted(tiny_case(family), mixed)
            return gguf_files.write(folder / "base.gguf", metadata, tensors), {}, whole.state_dict(), whole.config
        if kind in PUBLISHED:
            whole = tiny(family, **WIDTHS)
            is_chosen = {"chosen": lambda name: "experts" in name} if kind == "mxfp4" else {}
            whole = publish(whole, folder / "base", PUBLISHED[kind], **is_chosen)
            return folder / "base", {}, whole.state_dict(), whole.config
        whole = build(family)
        return saved(whole, folder / "base"), {"quantize": kind}, dequantized(whole, kind).state_dict(), whole.config

    place, options, values, config = on_first_rank(write)
    whole = type(tiny(family))(config).eval()
    whole.set_experts_implementation("eager")
    whole.load_state_dict(values)
    return place, options | {"dtype": "float32"}, whole


def follows_peft(folder, family, kind, layout, options, settings=None):
    place, loading, whole = base_in(folder, family, kind)
    mesh = sw.Mesh(**layout)
    model = sw.load(place, mesh=mesh, **loading)
    assert len([*frozen_weights(model)]) >= 4
    model, optimizer = sw.train.prepare(sw.train.add_lora(model, lora_alpha=32, **settings or {}), SGD, **options)
    sw.train.save_pretrained(model, folder / "start")
    reference = peft.PeftModel.from_pretrained(copy.deepcopy(whole), folder / "start", is_trainable=True).eval()
    of_reference = SGD(reference.parameters())
    for index in range(3):
        batch = batch_for(family, index)
        assert_same(step(model, optimizer, batch, mesh), step(reference, of_reference, batch))
    sw.train.save_pretrained(model, folder / "end")
    assert_same(peft.PeftModel.from_pretrained(whole, folder / "end").state_dict(), reference.state_dict())


def add(family, kind, options=None, settings=None, **layout):
    name = "-".join([family, kind, *(f"{key}{value}" for key, value in (layout | (options or {})).items())])
    ranks = layout.get("tp", 1) * layout.get("dp", 1) * layout.get("pp", 1)
    scenarios.add(ranks, name, follows_peft, family, kind, layout, options or {}, settings)


SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
add("llama", "int4", tp=2)
add("llama", "gptq", {"zero": 3}, dp=2)
add("gpt2", "int8", SAVERS, tp=2)
add("mixtral", "int4", {"activation_checkpointing": True}, tp=2)
add("qwen3", "int4", {}, {"modules_to_save": ["lm_head"]}, tp=2)
add("qwen3", "int8", {}, {"target_modules": ["q_proj", "lm_head"]}, pp=2)
add("qwen3", "fp8", tp=1)
for each in ("int8", "gptq", "awq", "nf4", "fp8", "nvfp4", "packed", "gguf"):
    add("llama", each, tp=3)
add("gpt_oss", "mxfp4", tp=3)
add("gpt_oss", "gguf", tp=3)
add("llama4_text", "int8", {}, {"target_modules": ["q_proj", "down_proj"]}, tp=3)
add("qwen3_moe", "fp8", tp=3)
for zero in range(4):
    add("llama", "int4", {"zero": zero, **SAVERS}, tp=2, dp=2)
add("llama", "int4", tp=4)


def adapted(folder, tp, dp=1, quantize="int4", dtype="float32", **options):
    mesh = sw.Mesh(tp=tp, dp=dp)
    model = sw.train.add_lora(sw.load(folder, mesh=mesh, quantize=quantize, dtype=dtype))
    return mesh, *sw.train.prepare(model, SGD, **options)


@scenarios.on(2)
def pefts_own_dora_has_the_same_gradients(folder):
    place, loading, whole = base_in(folder, "qwen3", "int4")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj", "embed_tokens"], use_dora=True)
    torch.manual_seed(0)  # so that every rank makes the same
    reference = perturbed(peft.get_peft_model(whole, config))
    on_first_rank(lambda: reference.save_pretrained(folder / "adapter", save_embedding_layers=False))
    model = sw.load(place, mesh=sw.Mesh(), **loading)
    model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True).eval()
    gradients = []
    for each in (model, reference):
        each(**batch_for("qwen3")).loss.backward()
        gradients.append({name: full_tensor(x.grad) for name, x in each.named_parameters() if x.requires_grad})
    assert_same(*gradients, 1e-4)


@scenarios.on(2)
def no_dequantized_matrix_is_kept(folder):
    place, _, _ = base_in(folder, "llama", "int4")
    for options in ({}, {"mixed_precision": "bf16"}):
        _, model, _ = adapted(place, 2, **options)
        kept, whole_ones = [], []
        with (
            pytest.MonkeyPatch.context() as patch,
            torch.autograd.graph.saved_tensors_hooks(lambda each, kept=kept: kept.append(each) or each, lambda x: x),
        ):
            patch.setattr(frozen_weight, "_dequantized", whole_ones.append)
            model(**batch_for("llama")).loss.backward()
            model(input_ids=batch_for("llama")["input_ids"], logits_to_keep=3).logits.sum().backward()
        assert not whole_ones
        assert sum(isinstance(each, FrozenWeight) for each in kept) > 20


@scenarios.on(2)
def in_panels_and_in_16_bits(folder):
    place, _, whole = base_in(folder, "llama", "int4")
    x = torch.randn(2, 20, whole.config.hidden_size, generator=torch.Generator().manual_seed(0))

    def of_head(model, dtype):
        given = x.to(dtype, copy=True).requires_grad_()
        (logits := model.lm_head(given)).float().square().sum().backward()
        return logits.float() / logits.abs().max(), given.grad.float() / given.grad.abs().max()

    for dtype, has_kernels in [(torch.float32, True), (torch.float32, False), (torch.bfloat16, True)]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(frozen_weight, "_PANEL_ITEMS", 1)
            patch.setattr(native, "is_built", lambda has_kernels=has_kernels: has_kernels and native.module())
            model = sw.load(place, mesh=sw.Mesh(dp=2), quantize="int4", dtype=dtype)
            tolerance = 1e-5 if dtype == torch.float32 else 0.05
            torch.testing.assert_close(of_head(model, dtype), of_head(whole, torch.float32), atol=tolerance, rtol=0)


@scenarios.on(2)
def its_weights_can_be_read_but_not_trained(folder):
    place, loading, whole = base_in(folder, "llama", "int4")
    model, ids = sw.load(place, mesh=sw.Mesh(), **loading), batch_for("llama")["input_ids"]
    weight, expected = (each.model.layers[0].mlp.down_proj.weight for each in (model, whole))
    assert weight.shape == expected.shape
    assert_same(weight[3:7] + 0, expected[3:7])
    assert_same(copy.deepcopy(weight), expected)
    x = torch.ones(whole.config.hidden_size)
    assert_same(functional.linear(x, model.lm_head.weight), whole.lm_head(x))
    model.load_state_dict(model.float().state_dict())
    with torch.inference_mode():
        assert_same(model(ids).logits, whole(ids).logits, 1e-4)
    assert torch.equal(*(each.generate(ids[:1], max_new_tokens=4, do_sample=False) for each in (model, whole)))
    assert "embed_tokens.weight is quantized" in refusal(sw.train.prepare, model, SGD)
    assert "embed_tokens.weight is quantized" in refusal(model.requires_grad_)
    for change in (weight.zero_, weight.data.zero_, weight[0].zero_, lambda: setattr(weight, "data", expected)):
        assert "down_proj.weight is quantized" in refusal(change)


@scenarios.on(2)
def resumes_on_another_mesh_with_the_same_base(folder):
    place, batch = base_in(folder, "llama", "int4")[0], batch_for("llama")
    mesh, model, optimizer = adapted(place, 2)
    step(model, optimizer, batch, mesh)
    sw.train.save_checkpoint(model, optimizer, folder / "run")
    other_mesh, other, of_other = adapted(place, 1, 2, zero=2)
    sw.train.load_checkpoint(other, of_other, folder / "run")
    for _ in range(2):
        assert_same(step(other, of_other, batch, other_mesh), step(model, optimizer, batch, mesh))
    assert "another" in refusal(sw.train.load_checkpoint, *adapted(place, 2, quantize="int8")[1:], folder / "run")


@scenarios.on(2)
def norms_alone_are_trained_and_saved_with_the_dequantized_rest(folder):
    place, loading, whole = base_in(folder, "llama", "gptq")
    mesh, batch = sw.Mesh(), batch_for("llama")
    model = sw.load(place, mesh=mesh, **loading)
    for each in (model, whole.requires_grad_(False)):
        each.model.layers[0].input_layernorm.requires_grad_()
    model, optimizer = sw.train.prepare(model, SGD)
    assert_same(step(model, optimizer, batch, mesh), step(whole, SGD(whole.parameters()), batch))
    sw.train.save_checkpoint(model, optimizer, folder / "run")
    sw.train.load_checkpoint(model, optimizer, folder / "run")
    assert_same(exported(model, folder / "out").state_dict(), whole.state_dict())


@scenarios.on(2)
def a_new_head_stays_unquantized(folder):
    place, loading, _ = base_in(folder, "llama", "int8")
    model = sw.load(place, mesh=sw.Mesh(), model_class="AutoModelForSequenceClassification", **loading)
    assert not isinstance(model.score.weight, FrozenWeight)
    assert sw.train.add_lora(model).score.weight.requires_grad


@scenarios.on(4)
def a_grid_is_refused(folder):
    place, loading, _ = base_in(folder, "llama", "int8")
    assert 'Use mode="1d"' in refusal(sw.load, place, mesh=sw.Mesh(mode="2d"), **loading)


@scenarios.on(1)
def the_gguf_files_of_every_family_open(folder):
    ids = torch.arange(3, 43)[None]
    for case in CASES:
        metadata, tensors, whole = gguf_files.converted(tiny_case(case), mixed)
        path = gguf_files.write(folder.with_name(f"{case}.gguf"), metadata, tensors)
        with torch.no_grad():
            assert_same(sw.load(path, mesh=sw.Mesh(), dtype="float32")(ids).logits, whole.eval()(ids).logits, 1e-3)


test_on_ranks = scenarios.as_test(sweep="int4-tp2$|gptq-dp2|no_dequantized|in_panels|its_weights")
