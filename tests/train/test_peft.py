"""PEFT's own models on a mesh, against PEFT in one process."""

import copy
import functools
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from peft.optimizers import create_lorafa_optimizer
from safetensors.torch import load_file

import shardwise as sw
from shardwise.distributed.collectives import tensors
from shardwise.distributed.lockstep import on_first_rank
from shardwise.distributed.mesh import rank_mesh
from support.finetuning import SGD, assert_same, batch_for, build, exported, step
from support.models import saved
from support.scenarios import Scenarios, refusal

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


@scenarios.on(2)
def lora_fa_sees_whole_matrices(folder):
    def make(model):
        return lambda _: create_lorafa_optimizer(model, r=4, lora_alpha=6, lr=0.01)

    mesh, settings, batch = sw.Mesh(), {"target_modules": "all-linear"}, batch_for("llama")
    whole, split = wrapped(build("llama"), settings), sw.parallelize(build("llama"), mesh=mesh)
    assert "PeftModel.from_pretrained" in refusal(split.load_adapter, "any")
    model = wrapped(split, settings)
    (model, optimizer), reference = sw.train.prepare(model, make(model)), make(whole)(None)
    for index in range(5):
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch), 1e-4)
        if index in (1, 2):
            sw.train.save_checkpoint(model, optimizer, folder)
            optimizer.state.clear()
            sw.train.load_checkpoint(model, optimizer, folder)
    for zero in (1, 2):
        model = wrapped(sw.parallelize(build("llama"), mesh=sw.Mesh(dp=2)), settings)
        assert "names for each parameter" in refusal(sw.train.prepare, model, make(model), zero=zero)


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
        merged = exported(model, folder / "merged")
        merged.config._experts_implementation = "eager"  # the others need aligned widths
        assert_same(logits(merged, batch), logits(whole, batch), 1e-4)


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
for family in ("qwen2_moe", "gpt_oss", "deepseek_v3", "qwen3_5_text", "gemma3_text", "lfm2", "bloom"):
    add_case(family, family, {"tp": 2}, LINEARS)
add_case("transposed-experts", "gpt_oss", {"tp": 2}, EXPERTS)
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


def with_a_reference_adapter(folder, sides, options):
    """As DPO does: a frozen copy of the adapter, or none, runs between a forward pass and its backward pass."""
    mesh, batch = sw.Mesh(**sides), {"input_ids": batch_for("llama")["input_ids"]}
    settings = LINEARS | {"modules_to_save": ["lm_head"]}

    def made(base):
        model = randomized(wrapped(base, settings))
        model.add_adapter("ref", copy.deepcopy(model.peft_config["default"]))
        for name, each in model.named_parameters():
            if ".default." in name:
                model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(each.data / 2)
        return model

    def trained(model, optimizer, batch):
        own = model(**batch).logits
        with model.disable_adapter():
            plain = logits(model, batch)
        model.set_adapter("ref")
        other = logits(model, batch)
        model.set_adapter("default")
        (loss := ((own - plain) * other).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()
        return loss.detach()

    whole = made(build("llama"))
    model, optimizer = sw.train.prepare(made(sw.parallelize(build("llama"), mesh=mesh)), SGD, **options)
    reference = SGD(whole.parameters())
    for _ in range(2):
        assert_same(trained(model, optimizer, mesh.split_batch(batch)), trained(whole, reference, batch), 1e-4)
    sw.train.save_pretrained(model, folder / "ours")
    model.save_pretrained(folder / "pefts")
    for name, place in [("default", "ours"), ("ref", "ours/ref"), ("default", "pefts"), ("ref", "pefts/ref")]:
        assert_same(stored(folder / place), peft.get_peft_model_state_dict(whole, adapter_name=name), 1e-4)
    sw.train.save_checkpoint(model, optimizer, folder / "run")
    resumed = sw.train.prepare(made(sw.parallelize(build("llama"), mesh=sw.Mesh(tp=2))), SGD)
    sw.train.load_checkpoint(*resumed, folder / "run")
    assert_same(trained(*resumed, batch), trained(whole, reference, batch), 1e-4)
    assert_same(peft.get_peft_model_state_dict(resumed[0]), peft.get_peft_model_state_dict(whole), 1e-4)
    resumed[0].delete_adapter("ref")
    assert_same(logits(resumed[0], batch), logits(whole, batch), 1e-4)
    sw.train.save_pretrained(resumed[0], folder / "ours")
    assert not (folder / "ours/ref").exists()


scenarios.add(2, "reference-tp", with_a_reference_adapter, {"tp": 2}, {"activation_checkpointing": True})
for zero in (1, 2, 3):
    scenarios.add(2, f"reference-zero-{zero}", with_a_reference_adapter, {"dp": 2}, {"zero": zero})


@scenarios.on(2)
def load_opens_an_adapter_to_train_it(folder):
    mesh, batch = sw.Mesh(), batch_for("llama")
    base = on_first_rank(lambda: saved(build("llama"), folder / "base"))
    whole = randomized(wrapped(build("llama"), DORA | {"lora_dropout": 0.5})).eval()
    whole.get_input_embeddings().weight.data *= 2
    on_first_rank(lambda: whole.save_pretrained(folder / "start", save_embedding_layers=True))
    model, optimizer = sw.train.prepare(sw.load(base, adapter=folder / "start", mesh=mesh), SGD)
    assert_same(step(model, optimizer, batch, mesh), step(whole, SGD(whole.parameters()), batch))
    sw.train.save_pretrained(model, folder / "end")
    again = peft.PeftModel.from_pretrained(build("llama"), folder / "end")
    assert_same(logits(again, batch), logits(whole, batch), 1e-4)
    assert "has an adapter already" in refusal(sw.train.add_lora, model)


@scenarios.on(2)
def load_follows_the_adapters_task_or_merges_it(folder):
    mesh, batch = sw.Mesh(), {"input_ids": batch_for("llama")["input_ids"][:1]}
    base = on_first_rank(lambda: saved(build("llama"), folder / "base"))
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    grown = build("llama")
    grown.resize_token_embeddings(110, mean_resizing=False)
    cases = {
        "labels": (wrapped(classifier, {"task_type": "SEQ_CLS"}), True),
        "tokens": (wrapped(grown, {"modules_to_save": ["embed_tokens", "lm_head"]}), False),
        "ia3": (peft.get_peft_model(build("llama"), peft.IA3Config()), False),
    }
    for name, (whole, stays_apart) in cases.items():
        on_first_rank(functools.partial(randomized(whole).save_pretrained, folder / name))
        model = sw.load(base, adapter=folder / name, mesh=mesh)
        assert isinstance(model, peft.PeftModel) == stays_apart
        assert_same(logits(model, batch), logits(whole, batch), 1e-4)


@scenarios.on(2)
def a_new_head_resumes_under_another_seed(folder):
    mesh, kind = sw.Mesh(), transformers.LlamaForSequenceClassification
    base = on_first_rank(lambda: saved(build("llama"), folder / "base"))

    def made(seed):
        torch.manual_seed(seed)
        return sw.train.prepare(sw.train.add_lora(sw.parallelize(kind.from_pretrained(base), mesh=mesh)), SGD)

    first, second, batch = made(0), made(1), {"input_ids": batch_for("llama")["input_ids"][:1]}
    sw.train.save_checkpoint(*first, folder / "run")
    sw.train.load_checkpoint(*second, folder / "run")
    assert_same(logits(second[0], batch), logits(first[0], batch), 0)


@scenarios.on(2)
def on_a_quantized_base(folder):
    mesh, batch = sw.Mesh(), batch_for("llama")
    base = sw.parallelize(build("llama", hidden_size=64, intermediate_size=128), mesh=mesh, quantize="int8")
    whole = randomized(wrapped(exported(base, folder / "base"), DORA))
    model = randomized(wrapped(peft.prepare_model_for_kbit_training(base), DORA))
    model, optimizer = sw.train.prepare(model, SGD)
    assert_same(step(model, optimizer, batch, mesh), step(whole, SGD(whole.parameters()), batch), 1e-4)
    assert_same(logits(exported(model.merge_and_unload(), folder / "merged"), batch), logits(whole, batch), 1e-3)


@scenarios.on(2)
def a_base_of_16_bits_starts_alike(folder):
    mesh = sw.Mesh()
    for convert in (lambda each: each, peft.prepare_model_for_kbit_training):
        whole = wrapped(convert(build("llama").bfloat16()), LINEARS)
        model = wrapped(convert(sw.parallelize(build("llama").bfloat16(), mesh=mesh)), LINEARS)
        assert_same(dict(model.named_parameters()), dict(whole.named_parameters()), 0)
    batch = batch_for("llama")
    model, optimizer = sw.train.prepare(model, SGD)
    assert_same(step(model, optimizer, batch, mesh), step(whole, SGD(whole.parameters()), batch))


@scenarios.on(2)
def ranks_with_other_seeds_start_from_the_first_ones(_folder):
    mesh = sw.Mesh()
    model = wrapped(sw.parallelize(build("llama"), mesh=mesh), LINEARS, seed=1 + mesh.rank)
    assert_same(dict(model.named_parameters()), dict(wrapped(build("llama"), LINEARS).named_parameters()), 0)


@scenarios.on(2)
def dropout_drops_the_same_inputs_on_all_ranks(_folder):
    batch, settings = batch_for("llama"), LINEARS | {"lora_dropout": 0.5, "init_lora_weights": False}
    model = wrapped(sw.parallelize(build("llama"), mesh=sw.Mesh()), settings).train()
    masks = {}
    for name, module in model.named_modules():
        if name.endswith("lora_dropout.default"):
            module.register_forward_hook(lambda _, __, output, name=name: masks.update({name: output}))
    model(**batch)
    with torch._C.DisableTorchFunctionSubclass():
        own = {name: (each == 0).flatten()[:256].tolist() for name, each in masks.items()}
    first, second = rank_mesh(sw.Mesh()).world.gather_objects(own)
    assert len(first) == 14 and len(set(map(tuple, first.values()))) == 14
    for name in first:
        assert (first[name] == second[name]) == ("o_proj" not in name and "down_proj" not in name), name


def parts_are_called_alone(_folder, sides, settings):
    mesh, ids = sw.Mesh(**sides), batch_for("qwen3", rows=4)["input_ids"]
    whole = randomized(wrapped(build("qwen3"), settings))
    model, _ = sw.train.prepare(randomized(wrapped(sw.parallelize(build("qwen3"), mesh=mesh), settings)), SGD)

    def gradients(model, ids):
        head = model.get_output_embeddings()
        hidden = model.get_decoder()(inputs_embeds=model.get_input_embeddings()(ids)).last_hidden_state
        plain = getattr(head, "base_layer", None) or head.original_module
        (head(hidden) * plain(hidden) + hidden @ head.weight.T).square().mean().backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    assert_same(gradients(model, mesh.split_batch(ids)), gradients(whole, ids), 1e-4)


scenarios.add(2, "alone", parts_are_called_alone, {"tp": 2}, TABLES | {"use_dora": True})
scenarios.add(4, "alone-replicas", parts_are_called_alone, {"tp": 2, "dp": 2}, TABLES)
scenarios.add(2, "alone-copies", parts_are_called_alone, {"tp": 2}, COPIES)


@scenarios.on(2)
def generates_and_mixes_adapters(_folder):
    def results(base):
        model = wrapped(base, LINEARS | {"init_lora_weights": False}).eval()
        model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj", "up_proj"], init_lora_weights=False))
        model.add_weighted_adapter(["default", "other"], [0.5, 2.0], "both", combination_type="cat")
        mixed = logits(model.eval(), {"input_ids": ids, "adapter_names": ["other", "__base__", "both"]})
        return mixed, model.generate(input_ids=ids, max_new_tokens=4, do_sample=False)

    ids = batch_for("llama", rows=3)["input_ids"]
    assert_same(results(sw.parallelize(build("llama"), mesh=sw.Mesh())), results(build("llama")), 1e-4)


@scenarios.on(2)
def only_dora_adds_collectives_to_a_forward_pass(_folder):
    def sums(adapt):
        model = adapt(sw.parallelize(build("llama"), mesh=sw.Mesh()))
        with mock.patch.object(tensors, "all_reduce", wraps=tensors.all_reduce) as counted:
            model(**batch_for("llama"))
        return counted.call_count

    plain = sums(lambda model: model)
    assert plain >= 4 and sums(functools.partial(wrapped, settings=LINEARS)) == plain
    assert sums(functools.partial(wrapped, settings=DORA)) == plain + 4  # two row-parallel layers in each of two


@scenarios.on(2)
def what_cannot_be_exact_is_refused(_folder):
    model, batch = sw.parallelize(build("llama"), mesh=sw.Mesh()), batch_for("llama")
    for words, config in {
        "IA3": peft.IA3Config(),
        "AdaLora": peft.AdaLoraConfig(total_step=1),
        "PROMPT_TUNING": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        "pissa": peft.LoraConfig(init_lora_weights="pissa"),
        "olora": peft.LoraConfig(init_lora_weights="olora"),
        "trainable_token_indices": peft.LoraConfig(trainable_token_indices=[0]),
        "layer_replication": peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]),
        "tied layers": peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
    }.items():
        assert words in refusal(peft.get_peft_model, model, config)
    assert "low_cpu_mem_usage" in refusal(peft.get_peft_model, model, peft.LoraConfig(), low_cpu_mem_usage=True)
    assert "Mixed" in refusal(peft.get_peft_model, model, peft.LoraConfig(), mixed=True)
    assert "a part of one" in refusal(peft.get_peft_model, model.model, peft.LoraConfig())
    assert all(each.requires_grad and "lora" not in name for name, each in model.named_parameters())
    whole, model = randomized(wrapped(build("llama"), LINEARS)), randomized(wrapped(model, LINEARS))
    assert_same(logits(model, batch), logits(whole, batch), 1e-4)
    assert "already" in refusal(peft.get_peft_model, model.get_base_model(), peft.LoraConfig(lora_alpha=1))
    assert model.peft_config["default"].lora_alpha == 6


test_on_ranks = scenarios.as_test("^(dora|copies|experts|load_opens.*|what_cannot.*)$")
