"""LoRA on a mesh, against PEFT in one process."""

import peft
import pytest
import torch
import transformers

import shardwise as sw
from shardwise.distributed.lockstep import on_first_rank
from support.finetuning import SGD, assert_same, batch_for, build, step
from support.models import PROMPT, assert_close, logits_of, saved
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def adapted(whole, tp, dp, settings, mode="1d", pp=1, **options):
    mesh = sw.Mesh(tp=tp, dp=dp, mode=mode, pp=pp)
    model = sw.train.add_lora(sw.parallelize(whole, mesh=mesh).train(), **settings)
    return mesh, *sw.train.prepare(model, SGD, **options)


def follows_peft(folder, family, tp, dp, settings, options):
    mesh, model, optimizer = adapted(build(family), tp, dp, settings, **options)
    sw.train.save_pretrained(model, folder / "start")
    whole = peft.PeftModel.from_pretrained(build(family), folder / "start", is_trainable=True)
    reference = SGD(whole.parameters())
    for index in range(3):
        batch = batch_for(family, index, 5 if mesh.mode == "1d" else 4)
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch))
    sw.train.save_pretrained(model, folder / "end")
    assert_same(peft.PeftModel.from_pretrained(build(family), folder / "end").state_dict(), whole.state_dict())


PATTERNED = {"r": 4, "use_rslora": True, "rank_pattern": {"v_proj": 2}, "modules_to_save": ["norm"]}
SAVERS = {"sequence_parallel": True, "activation_checkpointing": True}
scenarios.add(4, "shared-kv-heads", follows_peft, "llama", 4, 1, PATTERNED, {})
scenarios.add(4, "fused-and-transposed", follows_peft, "gpt2", 2, 2, {"lora_alpha": 32}, {"zero": 3, **SAVERS})
scenarios.add(4, "grid", follows_peft, "llama", 4, 1, PATTERNED, {"mode": "2d"})
scenarios.add(4, "stages", follows_peft, "llama", 2, 1, PATTERNED, {"pp": 2})
scenarios.add(2, "dora", follows_peft, "llama", 2, 1, {"use_dora": True, "modules_to_save": ["lm_head"]}, {})
scenarios.add(2, "router-is-a-linear", follows_peft, "llama4_text", 2, 1, {}, {})
CONFIG = peft.LoraConfig(target_modules=["q_proj", "o_proj", "lm_head"])
scenarios.add(2, "peft-config", follows_peft, "qwen3", 2, 1, {"config": CONFIG}, {})


@scenarios.on(2)
def resuming_needs_the_same_base(folder):
    batch, settings = batch_for("llama"), {"lora_dropout": 0.3}
    mesh, model, optimizer = adapted(build("llama"), 2, 1, settings)
    step(model, optimizer, batch, mesh)
    sw.train.save_checkpoint(model, optimizer, folder)
    assert sum(each.stat().st_size for each in folder.rglob("*.distcp")) < 300_000  # the base has 280,000 more
    _, other, of_other = adapted(build("llama"), 1, 2, settings, zero=3)
    sw.train.load_checkpoint(other, of_other, folder)
    with torch.no_grad():
        assert_same(other.eval()(**batch).logits, model.eval()(**batch).logits, 1e-4)
    assert "another" in refusal(sw.train.load_checkpoint, *adapted(build("llama", seed=1), 1, 2, {})[1:], folder)
    assert "lora_alpha=8" in refusal(
        sw.train.load_checkpoint, *adapted(build("llama"), 1, 2, {"lora_alpha": 2})[1:], folder
    )


@scenarios.on(2)
def a_new_head_is_trained_and_saved(folder):
    mesh, kind = sw.Mesh(), transformers.BertForSequenceClassification
    base = on_first_rank(lambda: saved(build("bert"), folder / "base"))  # it has no pooler either
    model = sw.load(base, mesh=mesh, model_class=kind, config_overrides={"num_labels": 3})
    model, optimizer = sw.train.prepare(sw.train.add_lora(model), SGD)
    batch = batch_for("bert") | {"labels": torch.arange(5) % 3}
    step(model, optimizer, batch, mesh)
    sw.train.save_pretrained(model, folder / "out")
    whole = peft.PeftModel.from_pretrained(kind.from_pretrained(base, num_labels=3), folder / "out")
    assert_same(model(**batch).logits, whole(**batch).logits, 1e-4)


@scenarios.on(2)
def on_a_base_of_16_bits(folder):
    batch, whole = batch_for("llama"), build("llama").bfloat16()
    mesh, model, optimizer = adapted(whole, 1, 2, {"lora_alpha": 64}, zero=3)
    losses = [step(model, optimizer, batch, mesh)[0] for _ in range(3)]
    assert losses[2] < losses[0] - 0.05
    assert {each.requires_grad: each.dtype for each in model.parameters()} == {
        True: torch.float32,
        False: torch.bfloat16,
    }
    assert "one dtype" in refusal(adapted, whole, 1, 2, {"modules_to_save": ["norm"]}, zero=1)


@scenarios.on(2)
def a_convolution_named_conv1d_is_no_linear_layer(_folder):
    convolution = type("Conv1D", (torch.nn.Sequential,), {})(torch.nn.Conv1d(8, 8, 1))
    whole = torch.nn.Sequential(convolution, torch.nn.Linear(8, 8))
    model = sw.train.add_lora(sw.parallelize(whole, mesh=sw.Mesh(dp=2)))
    assert {name for name, each in model.named_parameters() if each.requires_grad} == {
        "1.lora_A.default.weight",
        "1.lora_B.default.weight",
    }


@scenarios.on(2)
def every_linear_layer_but_no_stacked_experts(_folder):
    for family, wanted in [("qwen2_moe", "shared_expert.up_proj"), ("nemotron_h", "mixer.out_proj")]:
        model = sw.train.add_lora(sw.parallelize(build(family).eval(), mesh=sw.Mesh(dp=2)), lora_dropout=0.5)
        trained = [name for name, each in model.named_parameters() if each.requires_grad]
        assert any(wanted in name for name in trained) and not any(".experts." in name for name in trained)
        assert not any(each.training for each in model.modules())


@scenarios.on(2)
def settings_that_cannot_be_followed(folder):
    model = sw.parallelize(build("llama"), mesh=sw.Mesh(dp=2))
    for words, settings in {
        "matches no linear": {"target_modules": ["query"]},
        "only linear layers": {"target_modules": ["embed_tokens"]},
        "lacks": {"modules_to_save": ["classifier"]},
        "target_parameters": {"config": peft.LoraConfig(target_parameters=["down_proj"])},
        "bias": {"config": peft.LoraConfig(bias="all")},
        "Use 'lora_alpha'": {"alpha": 2},
    }.items():
        assert words in refusal(sw.train.add_lora, model, **settings)
    assert all(each.requires_grad for each in model.parameters())


@scenarios.on(2)
def what_the_adapter_would_lack_is_not_trained(folder):
    model = sw.train.add_lora(sw.parallelize(build("llama"), mesh=sw.Mesh(dp=2)))
    model.model.norm.requires_grad_()
    assert "modules_to_save" in refusal(sw.train.prepare, model, SGD)
    model.model.norm.requires_grad_(False)
    model, optimizer = sw.train.prepare(model, SGD)
    model.model.norm.requires_grad_()
    assert "model.norm.weight" in refusal(optimizer.step)
    assert "modules_to_save" in refusal(sw.train.save_pretrained, model, folder)


test_on_ranks = scenarios.as_test(sweep="^(?!grid|stages|dora|router|fused)")


def test_llm_takes_the_adapter(llama, llama_folder, tmp_path):
    def run():
        mesh = sw.Mesh()
        model, optimizer = sw.train.prepare(sw.train.add_lora(sw.load(llama_folder, mesh=mesh), lora_alpha=64), SGD)
        step(model, optimizer, batch_for("llama"), mesh)
        sw.train.save_pretrained(model, tmp_path / "adapter")
        return logits_of(model, PROMPT)

    trained = sw.launch(run, ranks=2)[0]
    with sw.LLM(llama_folder, tp=3, adapter=tmp_path / "adapter") as llm:
        assert_close(llm.logits(PROMPT), trained)
    with pytest.raises(AssertionError):
        assert_close(trained, logits_of(llama, PROMPT), 1e-2)
