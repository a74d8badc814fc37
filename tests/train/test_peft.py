"""PEFT's own models on a mesh, against PEFT in one process."""

import copy
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.distributed.lockstep import on_first_rank
from support.finetuning import SGD, assert_same, batch_for, build, exported, step
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def wrapped(model, settings, seed=1):
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | copy.deepcopy(settings)))


def randomized(model, seed=2):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for each in (each for each in model.parameters() if each.requires_grad):
            each.add_(torch.randn(each.shape, generator=generator) / 16)
    return model


def stored(folder):
    return load_file(folder / "adapter_model.safetensors")


def logits(model, batch):
    with torch.no_grad():
        return model(**batch).logits


def follows_peft(folder, family, sides, settings, options):
    mesh = sw.Mesh(**sides)
    whole, model = wrapped(build(family), settings), wrapped(sw.parallelize(build(family), mesh=mesh), settings)
    assert mesh.pp > 1 or model.get_nb_trainable_parameters() == whole.get_nb_trainable_parameters()
    on_first_rank(lambda: whole.save_pretrained(folder / "expected"))
    model.save_pretrained(folder / "initial")
    assert_same(stored(folder / "initial"), stored(folder / "expected"))

    randomized(whole)
    on_first_rank(lambda: whole.save_pretrained(folder / "start"))
    model = peft.PeftModel.from_pretrained(
        sw.parallelize(build(family), mesh=mesh), folder / "start", is_trainable=True
    )
    (model, optimizer), reference = sw.train.prepare(model.train(), SGD, **options), SGD(whole.parameters())
    for index in range(2):
        batch = batch_for(family, index, 5 if mesh.mode == "1d" else 4)
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch))
    sw.train.save_pretrained(model, folder / "end")
    assert_same(stored(folder / "end"), peft.get_peft_model_state_dict(whole, save_embedding_layers=False), 1e-4)

    with model.disable_adapter(), whole.disable_adapter():
        assert_same(logits(model, batch), plain := logits(whole, batch), 1e-4)
    assert_same(logits(model, batch), adapted := logits(whole, batch), 1e-4)
    assert (adapted - plain).abs().max() > 1e-2
    model, whole = model.merge_and_unload(), whole.merge_and_unload()
    assert_same(logits(model, batch), logits(whole, batch), 1e-4)
    if not settings.get("lora_bias"):
        assert_same(logits(exported(model, folder / "merged"), batch), logits(whole, batch), 1e-4)


def add_case(name, family, sides, settings, **options):
    ranks = sides.get("tp", 1) * sides.get("dp", 1) * sides.get("pp", 1)
    scenarios.add(ranks, name, follows_peft, family, sides, settings, options)


LINEARS = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}
DORA = LINEARS | {"use_dora": True, "use_rslora": True, "init_lora_weights": False}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}
COPIES = LINEARS | {"modules_to_save": ["embed_tokens", "lm_head", "norm", "layers.0.mlp", "layers.1.self_attn.o_proj"]}
TIED = LINEARS | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
GRID, STAGES = {"tp": 4, "mode": "2d"}, {"tp": 2, "pp": 2}

add_case("dora", "llama", {"tp": 2}, DORA)
add_case("copies", "llama", {"tp": 2}, COPIES)
add_case("experts", "mixtral", {"tp": 2}, EXPERTS)
add_case("tables", "qwen3", {"tp": 3}, TABLES)
add_case("tables-dora", "qwen3", {"tp": 3}, TABLES | {"use_dora": True, "init_lora_weights": False})
add_case("tables-tied", "llama", {"tp": 2}, TABLES | {"init_lora_weights": "gaussian"}, **SAVERS)
add_case("tied-copies", "llama", {"tp": 3}, TIED)
add_case("biases", "llama", {"tp": 3}, LINEARS | {"bias": "all", "lora_bias": True})
add_case("fused-dora", "gpt2", {"tp": 3}, DORA)
add_case("fused-qkv", "phi3", {"tp": 3}, LINEARS | {"init_lora_weights": "orthogonal"})
add_case("all-linear-experts", "mixtral", {"tp": 3}, LINEARS)
add_case(
    "classifier", "vit", {"tp": 2}, {"target_modules": r".*(q_proj|projection)", "modules_to_save": ["classifier"]}
)
add_case("encoder-decoder", "t5", {"tp": 2}, {"target_modules": ["q", "o", "wo", "relative_attention_bias"]})
for zero in range(4):
    add_case(f"zero-{zero}", "llama", {"dp": 2}, COPIES | DORA, zero=zero)
add_case("zero-3-experts", "mixtral", {"tp": 2, "dp": 2}, EXPERTS, zero=3, **SAVERS)
add_case("zero-3-split", "llama", {"tp": 2, "dp": 2}, COPIES | DORA, zero=3, **SAVERS)
add_case("shared-kv-heads", "llama", {"tp": 4}, DORA)
add_case("grid", "llama", GRID, COPIES | DORA)
add_case("grid-tables", "qwen3", GRID, TABLES | {"use_dora": True})
add_case("grid-experts", "mixtral", GRID, EXPERTS)
add_case("stages", "llama", STAGES, DORA | {"modules_to_save": ["lm_head", "norm"]})
add_case("stages-tables", "qwen3", STAGES, TABLES)
add_case("stages-experts", "mixtral", STAGES, EXPERTS)

test_on_ranks = scenarios.as_test("^(dora|copies|experts)$")
