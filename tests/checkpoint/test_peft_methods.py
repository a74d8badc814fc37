"""Adapters beyond a plain LoRA, and those with added tokens, against PEFT's unmerged model."""

import copy
import gc
import tempfile

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BartConfig,
    BartForConditionalGeneration,
)
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from support import tokenizers
from support.adapters import TIED, USUAL, other_family, perturbed, trained
from support.models import PROMPT, assert_close, assert_matches, edit_json, logits_of, saved, tiny

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning"),
]  # PEFT's, about tied tables and Conv1D

TABLES = ["embed_tokens", "lm_head"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LINEARS = {"target_modules": ["q_proj", "down_proj"]}
OLMOE = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "eos_token_id": None}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "head_dim": 8}


def lora(**settings):
    return peft.LoraConfig(**USUAL | settings)


def build(family, changes):
    return other_family(family, **changes) if family in ("olmo", "olmoe", "gpt_oss") else tiny(family, **changes)


def cases(usual, further):
    return [*usual, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in further)]


METHODS = {
    "dora": ("qwen2", {}, lora(use_dora=True, bias="all", modules_to_save=["norm"])),
    "dora on tables": ("gpt2", {}, lora(use_dora=True, target_modules=["c_attn", "wte"])),
    "experts": ("qwen3_moe", {}, lora(r=3, target_modules=["q_proj"], target_parameters=[*STACKS, "mlp.gate.weight"])),
    "experts of another family": ("gpt_oss", GPT_OSS, lora(target_modules=["q_proj"], target_parameters=STACKS)),
    "tokens": ("llama", TIED, lora(trainable_token_indices=[100, 0, 51])),
    "ia3": ("qwen2", {}, peft.IA3Config()),
    "pissa": ("llama", {}, lora(init_lora_weights="pissa")),
}
MORE_METHODS = {
    "all linears of a mixture": ("mixtral", {}, lora(target_modules="all-linear")),
    "experts by their old names": ("qwen3_moe", {"mlp_only_layers": [0]}, lora(target_modules=["down_proj"])),
    "one stack": ("olmoe", OLMOE, lora(target_modules=[], target_parameters=STACKS[1:], use_rslora=True)),
    "saved experts": ("mixtral", {}, lora(target_modules=["q_proj"], modules_to_save=["experts"])),
    "dora of another family": ("olmo", {}, lora(use_dora=True, target_modules="all-linear")),
    "dora, fused": ("gpt_neox", {}, lora(use_dora=True, target_modules="all-linear")),
    "dora, tied": ("llama", TIED, lora(use_dora=True, modules_to_save=TABLES, ensure_weight_tying=True)),
    "dora on the head": ("gemma3_text", {}, lora(use_dora=True, target_modules=TABLES)),
    "tokens by table": ("llama", {}, lora(trainable_token_indices={"embed_tokens": [7], "lm_head": [3, 2]})),
    "only tokens": ("olmo", {}, peft.TrainableTokensConfig(token_indices=[7, 50])),
    "new biases": ("olmo", {}, lora(lora_bias=True)),
    "olora": ("gpt2", {}, lora(init_lora_weights="olora", target_modules=["c_fc"])),
    "mica": ("llama", {}, lora(init_lora_weights="mica")),
    "adalora": ("llama", {}, peft.AdaLoraConfig(total_step=10, **LINEARS)),
    "loha": ("llama", {}, peft.LoHaConfig(**LINEARS)),
    "lokr": ("llama", {}, peft.LoKrConfig(**LINEARS)),
    "oft": ("llama", {}, peft.OFTConfig(oft_block_size=16, **LINEARS)),
    "boft": ("llama", {}, peft.BOFTConfig(**LINEARS)),
    "vera": ("llama", {}, peft.VeraConfig(r=8, **LINEARS)),
    "vera, regenerated": ("llama", {}, peft.VeraConfig(r=8, save_projection=False, **LINEARS)),
    "vblora": ("llama", {}, peft.VBLoRAConfig(vector_length=16, num_vectors=8, **LINEARS)),
    "fourier": ("llama", {}, peft.FourierFTConfig(n_frequency=100, scaling=3000.0, **LINEARS)),
    "hra": ("llama", {}, peft.HRAConfig(**LINEARS)),
    "miss": ("llama", {}, peft.MissConfig(r=8, **LINEARS)),
    "randlora": ("llama", {}, peft.RandLoraConfig(r=8, **LINEARS)),
    "delora": ("llama", {}, peft.DeloraConfig(**LINEARS)),
    "gralora": ("llama", {}, peft.GraloraConfig(r=8, **LINEARS)),
    "waveft": ("llama", {}, peft.WaveFTConfig(n_frequency=100, **LINEARS)),
    "hira": ("llama", {}, peft.HiraConfig(**LINEARS)),
    "shira": ("llama", {}, peft.ShiraConfig(r=4, **LINEARS)),
    "road": ("qwen2", {}, peft.RoadConfig(group_size=16, **LINEARS)),
    "c3a": ("llama", {}, peft.C3AConfig(block_size=16, **LINEARS)),
    "norms": ("llama", {}, peft.LNTuningConfig()),
}


@pytest.mark.parametrize("case", cases(METHODS, MORE_METHODS))
def test_the_answers_are_pefts(case, tmp_path):
    family, changes, config = (METHODS | MORE_METHODS)[case]
    base = build(family, changes)
    expected = trained(base, tmp_path / "adapter", config)
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=2) as llm:
        assert_matches(llm, expected, new_tokens=2)


RESIZED = {
    "trained tables": ("llama", {}, 109, lora(modules_to_save=TABLES)),
    "tied, of another family": ("olmo", {}, 109, lora(target_modules=["embed_tokens", "q_proj"])),
    "trainable tokens": ("llama", TIED, 103, lora(trainable_token_indices=[101, 102])),
}
MORE_RESIZED = {
    "frozen tables": ("gptj", {}, 109, lora(target_modules=["q_proj"])),
    "adapted tables": ("llama", {}, 109, lora(target_modules=TABLES)),
    "untied": ("olmo", {}, 109, lora(modules_to_save=TABLES)),
    "one table": ("llama", TIED, 109, lora(modules_to_save=TABLES[:1])),
    "dora": ("llama", TIED, 109, lora(use_dora=True, modules_to_save=TABLES)),
    "padding removed": ("qwen2", {"vocab_size": 128}, 105, lora(modules_to_save=TABLES)),
}


@pytest.mark.parametrize("case", cases(RESIZED, MORE_RESIZED))
def test_a_resized_vocabulary(case, tmp_path):
    family, changes, size, config = (RESIZED | MORE_RESIZED)[case]
    base = AutoModelForCausalLM.from_pretrained(saved(build(family, changes), tmp_path / "base"))
    base.resize_token_embeddings(size, mean_resizing=False)
    expected, prompt = trained(base, tmp_path / "adapter", config), [*PROMPT, size - 1, size - 2]
    with sw.LLM(tmp_path / "adapter", tp=2) as llm:
        assert_matches(llm, expected, prompt, new_tokens=2)
        llm.save(tmp_path / "saved")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(logits_of(merged, prompt), logits_of(expected, prompt))


def test_added_tokens_whose_rows_were_not_saved(text_folder, tmp_path, caplog):
    tokenizer, base = AutoTokenizer.from_pretrained(text_folder), AutoModelForCausalLM.from_pretrained(text_folder)
    tokenizer.add_tokens([f"<{each}>" for each in range(len(tokenizer), base.config.vocab_size + 1)])
    base.resize_token_embeddings(len(tokenizer))
    trained(base, tmp_path, saving={"save_embedding_layers": False})
    tokenizer.save_pretrained(tmp_path)
    with sw.LLM(tmp_path, tp=2) as llm:
        prompt = llm.tokenizer.encode(f"a <{len(tokenizer) - 1}> b")
        assert len(tokenizer) - 1 in prompt
        expected = logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), prompt)
        assert_close(llm.logits(prompt), expected, 1e-3)  # transformers adds a little noise to the mean
    assert "1 added tokens" in caplog.text


def test_a_tokenizer_that_outgrew_the_base_already_adds_no_tokens(tmp_path):
    tokenizer = tokenizers.byte_level()
    tokenizer.save_pretrained(saved(tiny(vocab_size=len(tokenizer) - 1), tmp_path / "base"))
    expected = trained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    with sw.LLM(tmp_path / "adapter", tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(expected, PROMPT))


def test_an_adapter_may_bring_a_chat_template_alone(text_folder, tmp_path):
    trained(AutoModelForCausalLM.from_pretrained(text_folder), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    with sw.LLM(tmp_path, tp=1) as llm:
        assert llm.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Q: Hi"


def test_an_adapter_beside_its_weights_is_applied_with_a_notice(tmp_path, caplog):
    expected = trained(AutoModelForCausalLM.from_pretrained(saved(tiny(), tmp_path)), tmp_path)
    with sw.LLM(tmp_path, tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(expected, PROMPT))
    assert caplog.text.count("If it is merged into them already") == 1


def test_a_folder_of_checkpoints_points_to_one(llama, tmp_path):
    trained(llama, tmp_path / "checkpoint-50")
    with pytest.raises(sw.ShardwiseError, match=f"subfolder, give one such as {tmp_path}/checkpoint-50"):
        sw.LLM(tmp_path)


@pytest.mark.exhaustive
def test_finetune_goes_on_from_an_adapter_with_added_tokens(text_folder, tmp_path):
    tokenizer, base = AutoTokenizer.from_pretrained(text_folder), AutoModelForCausalLM.from_pretrained(text_folder)
    tokenizer.add_tokens([f"<{each}>" for each in range(len(tokenizer), base.config.vocab_size + 1)])
    base.resize_token_embeddings(len(tokenizer))
    first = trained(base, tmp_path / "first", modules_to_save=TABLES).merge_and_unload()
    tokenizer.save_pretrained(tmp_path / "first")
    (tmp_path / "data.jsonl").write_text(f'{{"text": "a <{len(tokenizer) - 1}> b"}}\n' * 32)
    assert CliRunner().invoke(app, ["convert", str(tmp_path / "first"), str(tmp_path / "merged")]).exception is None
    paths = [tmp_path / "merged", tmp_path / "data.jsonl", "--output", tmp_path / "second"]
    assert CliRunner().invoke(app, ["finetune", *map(str, paths), "--lora"]).exception is None
    with sw.LLM(tmp_path / "second", tp=2) as llm:
        assert_matches(llm, peft.PeftModel.from_pretrained(first, tmp_path / "second").eval(), new_tokens=2)


@pytest.mark.parametrize("family", cases(["olmoe"], ["qwen3_moe"]))
def test_a_lora_on_single_experts_as_transformers_4_had_them(family, tmp_path):
    base = build(family, OLMOE if family == "olmoe" else {})
    expected, tensors = copy.deepcopy(base), {}
    for name, stack in ((name, each.data) for name, each in expected.named_parameters() if each.ndim == 3):
        experts, _, kind = name.rpartition(".")
        parts = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
        for part, matrices in zip(parts, stack.chunk(len(parts), 1), strict=True):
            for index, matrix in enumerate(matrices):
                a, b = 0.2 * torch.randn(2, matrix.shape[1]), 0.2 * torch.randn(len(matrix), 2)
                matrix += 1.5 * b @ a
                module = f"base_model.model.{experts}.{index}.{part}"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    lora(r=2, lora_alpha=3, target_modules=["gate_proj", "up_proj", "down_proj"]).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=2) as llm:
        assert_matches(llm, expected, new_tokens=2)


def test_load_opens_a_classifiers_adapter_with_its_head(tmp_path, caplog):
    saved(other_family("llama", pad_token_id=None), tmp_path / "base")  # so it refuses a batch of two
    base = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    expected = perturbed(peft.get_peft_model(base, lora(task_type="SEQ_CLS", use_dora=True)))
    expected.save_pretrained(tmp_path / "adapter")
    caplog.clear()
    with sw.load(tmp_path / "adapter", tp=2) as model:
        assert_close(logits_of(model, PROMPT), logits_of(expected, PROMPT))
        model.save(tmp_path / "saved")
    assert "random" not in caplog.text
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert_close(logits_of(merged, PROMPT), logits_of(expected, PROMPT))


def test_a_resized_encoder_decoder_is_converted(tmp_path):
    sizes = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    saved(perturbed(BartForConditionalGeneration(BartConfig(vocab_size=101, d_model=16, **sizes))), tmp_path / "base")
    base = BartForConditionalGeneration.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(105)
    expected = perturbed(peft.get_peft_model(base, lora(task_type="SEQ_2_SEQ_LM")))
    expected.save_pretrained(tmp_path / "adapter")
    assert CliRunner().invoke(app, ["convert", str(tmp_path / "adapter"), str(tmp_path / "merged")]).exit_code == 0
    merged, ids = BartForConditionalGeneration.from_pretrained(tmp_path / "merged"), torch.tensor([[3, 104, 5]])
    assert_close(merged(input_ids=ids).logits, expected(input_ids=ids).logits)


def test_merging_leaves_no_files_and_no_trace_in_the_random_state(llama, llama_folder, tmp_path, monkeypatch):
    expected = trained(llama, tmp_path / "adapter", peft.LoHaConfig(**LINEARS))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    state = torch.get_rng_state()
    with sw.LLM(llama_folder, adapter=tmp_path / "adapter", tp=2) as llm:
        assert torch.equal(torch.get_rng_state(), state)
        gc.collect()
        assert not list(scratch.glob("shardwise-*"))
        assert_matches(llm, expected, new_tokens=2)


def test_learned_prompts_are_refused_by_name(llama_folder, tmp_path):
    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(llama_folder))
    assert "PROMPT_TUNING" in str(CliRunner().invoke(app, ["plan", str(tmp_path)]).exception)
