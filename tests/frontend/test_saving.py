"""`LLM.save` through real ranks."""

import json
import shutil
import threading
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.checkpoint import writer
from support import tokenizers
from support.models import (
    PROMPT,
    assert_close,
    assert_folder_matches,
    assert_matches,
    edit_json,
    logits_of,
    saved,
    tiny,
)
from support.processes import peak_memory
from support.published import publish

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces end inside panels and ranks' slices, as a large model's do."""
    monkeypatch.setattr(writer, "_PIECE_ITEMS", 2500)
    monkeypatch.setattr("shardwise.tensors.sources._PIECE_ITEMS", 2500)


def save_and_move(source, **options):
    """The logits, and a folder saved after the source was gone."""
    with sw.LLM(source, **{"tp": 2} | options) as llm:
        shutil.rmtree(source)
        llm.save(source.with_name("saved"))
        return llm.logits(PROMPT), source.with_name("saved").rename(source.with_name("moved"))


def logits_from(folder, **options):
    with sw.LLM(folder, **{"tp": 2} | options) as llm:
        return llm.logits(PROMPT)


def in_transformers(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, problems = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(problems.values())
    return model


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("gptj", {}, {}),
        ("llama", {}, {"quantize": "int8"}),
        ("llama", {}, {"quantize": "int4", "dtype": "bfloat16"}),
    ],
)
def test_a_moved_folder_reopens_without_its_source(family, changes, options, tmp_path):
    logits, folder = save_and_move(saved(tiny(family, **changes), tmp_path / "source"), **options)
    assert torch.equal(logits_from(folder), logits)
    assert_close(logits_from(folder, tp=3), logits, 0.05 if "dtype" in options else 1e-4)
    (folder / "model.safetensors").unlink()
    with pytest.raises(sw.ShardwiseError, match=r"lacks model\.safetensors"):
        sw.LLM(folder)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"tp": 5}),
        ("gpt2", {"n_embd": 40, "n_head": 5}, {"dtype": "float16"}),
        ("gpt_neox", {}, {"dtype": "bfloat16", "tp": 3}),
        ("phi3", {}, {"dtype": "bfloat16", "backend": "reference"}),
        ("mixtral", {"hidden_act": "prelu"}, {}),
        ("qwen3_moe", {}, {"shares": [3, 1]}),
        ("gemma3_text", {}, {}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24}, {}),
        ("bloom", {}, {}),
    ],
)
def test_transformers_loads_the_same_model(family, changes, options, tmp_path):
    model = tiny(family, **changes)
    _, folder = save_and_move(saved(model, tmp_path / "source"), **options)
    reopened = in_transformers(folder)
    expected = {
        name: each.to(getattr(torch, options.get("dtype", "float32"))) for name, each in model.state_dict().items()
    }
    assert_close(reopened.state_dict(), expected, 0)
    assert_close(logits_of(reopened.float(), PROMPT), logits_of(model, PROMPT), 0.1 if "dtype" in options else 1e-6)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"quantize": "int4", "tp": 3}),
        ("phi3", {"quantize": "fp8", "tp": 3}),
        ("qwen3_moe", {"quantize": "int8", "tp": 3}),
        ("gpt_neox", {"quantize": "int4", "tp": 1, "backend": "reference"}),
    ],
)
def test_quantized_families_reopen(family, options, tmp_path):
    logits, folder = save_and_move(saved(tiny(family), tmp_path / "source"), **options)
    assert torch.equal(logits_from(folder, **options | {"quantize": None}), logits)
    with pytest.raises(RuntimeError):
        AutoModelForCausalLM.from_pretrained(folder)


def test_a_published_checkpoint_keeps_its_values(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    model = publish(tiny(), tmp_path / "source", settings)
    _, folder = save_and_move(tmp_path / "source", dtype="float32")
    assert_folder_matches(folder, model, tp=3)


def test_random_weights_and_overrides_are_kept(tmp_path):
    tiny().config.save_pretrained(tmp_path / "source")
    overrides = {"num_hidden_layers": 3, "rope_theta": 50.0, "hidden_act": "gelu"}
    logits, folder = save_and_move(tmp_path / "source", random_weights=True, config_overrides=overrides)
    model = in_transformers(folder)
    assert_close(logits_of(model, PROMPT), logits, 1e-5)
    assert (model.config.rope_parameters["rope_theta"], model.config.architectures) == (50, ["LlamaForCausalLM"])


def test_a_head_that_differs_from_its_tied_table_is_kept(tmp_path):
    model = tiny()
    edit_json(saved(model, tmp_path / "source") / "config.json", tie_word_embeddings=True)
    _, folder = save_and_move(tmp_path / "source")
    assert_close(logits_of(in_transformers(folder), PROMPT), logits_of(model, PROMPT))


@pytest.mark.parametrize("settings_file", ["generation_config.json", "config.json"])
def test_the_tokenizer_and_generation_settings_are_kept(settings_file, text_folder, tmp_path):
    source, chat = shutil.copytree(text_folder, tmp_path / "source"), [{"role": "user", "content": "Hi"}]
    edit_json(source / settings_file, do_sample=True, temperature=5.0)
    if settings_file == "config.json":
        (source / "generation_config.json").unlink()
    with sw.LLM(source, tp=1) as llm:
        shutil.rmtree(source)
        llm.save(source)
        expected = llm.chat(chat, max_tokens=12, seed=1)
        assert expected != llm.chat(chat, max_tokens=12, temperature=0)
    with sw.LLM(source, tp=1) as llm:
        llm.save(source)  # over the folder that it came from
        assert llm.chat(chat, max_tokens=12, seed=1) == expected
    with pytest.raises(sw.ShardwiseError, match="closed"):
        llm.save(source)
    (source / "chat_template.jinja").unlink()
    with pytest.raises(sw.ShardwiseError, match=r"lacks chat_template\.jinja"):
        sw.LLM(source)


def test_a_tokenizer_from_elsewhere_splits_text_as_before(tmp_path):
    given, text = tokenizers.byte_fallback(), "a b é 12"
    source = saved(tiny("qwen2", vocab_size=tokenizers.VOCABULARY), tmp_path / "source")
    _, folder = save_and_move(source, tp=1, tokenizer=given)
    with sw.LLM(folder, tp=1) as llm:
        assert llm.tokenizer(text).input_ids == given(text).input_ids


def test_saving_while_generating_and_after_a_refusal(llm, llama, llama_folder, tmp_path):
    with pytest.raises(ValueError, match="did not save"):
        llm.save(llama_folder)
    saver = threading.Thread(target=llm.save, args=[tmp_path])
    saver.start()
    while saver.is_alive():
        assert_matches(llm, llama, new_tokens=4)
    assert_close(load_file(tmp_path / "model.safetensors"), llama.state_dict(), 0)


@pytest.mark.fresh_processes
def test_no_process_holds_the_model(tmp_path, monkeypatch):
    monkeypatch.undo()
    config = tiny().config
    config.update({"vocab_size": 40_000, "hidden_size": 512})
    config.save_pretrained(tmp_path / "source")

    with sw.LLM(tmp_path / "source", tp=2, random_weights=True) as llm:
        before = [peak_memory(rank.pid) for rank in llm.ranks]
        tracemalloc.start()
        llm.save(tmp_path / "saved")
        _, in_caller = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        in_ranks = [peak_memory(rank.pid) - peak for rank, peak in zip(llm.ranks, before, strict=True)]
    assert max(in_caller, *in_ranks) < (tmp_path / "saved" / "model.safetensors").stat().st_size / 4


def write_version_one(model, folder):
    """By docs/reference/formats.md alone. The model is given the values that the folder stands for."""
    generator, tensors = torch.Generator().manual_seed(0), dict(model.state_dict())
    matrices = [name for name in tensors if "proj" in name]
    for index, name in enumerate(matrices):
        kind, (outputs, inputs) = ["int4", "int8", "fp8", "int4"][index % 4], tensors[name].shape
        levels, groups = 16 if kind == "int4" else 256, torch.arange(inputs) // [32, 20, 64][index % 3]
        groups = groups[torch.randperm(inputs, generator=generator)] if index % 2 else groups
        codes = torch.randint(levels, (outputs, -(-inputs // 32), 32), generator=generator, dtype=torch.uint8)
        scales = torch.rand(outputs, int(groups.max()) + 1, generator=generator) / levels / 3
        scales = scales.to([torch.float32, torch.float16, torch.bfloat16][index // 2 % 3])
        zeros = torch.full(scales.shape, levels // 2)
        if kind != "fp8" and index % 5 < 3:
            zeros = tensors[f"{name}.zeros"] = torch.randint(levels, scales.shape, generator=generator).byte()
        if kind == "fp8":
            codes[codes % 128 == 127] = 0
            values = codes.view(torch.float8_e4m3fn).float().flatten(1)[:, :inputs]
        else:
            values = codes.flatten(1)[:, :inputs].float() - zeros[:, groups]
        tensors[name].copy_(values * scales[:, groups])
        tensors[name] = codes[..., :16] + 16 * codes[..., 16:] if kind == "int4" else codes
        tensors |= {f"{name}.{kind}_scales": scales, f"{name}.groups": groups.int()}
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", dtype="float32", quantization_config={"quant_method": "shardwise"})
    save_file(tensors, folder / "model.safetensors")
    (folder / "shardwise.json").write_text(
        json.dumps({"format_version": 1, "files": dict.fromkeys(["config.json", "model.safetensors"], "0" * 64)})
    )
    return folder


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_version_one_with_zero_points_and_scattered_groups(backend, tmp_path):
    model = tiny(hidden_size=72, intermediate_size=100)
    logits, folder = save_and_move(write_version_one(model, tmp_path / "source"), backend=backend)
    assert_close(logits, logits_of(model, PROMPT))
    if backend == "cpu":
        assert torch.equal(logits_from(folder), logits)
    assert_folder_matches(folder, model, tp=3)


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        (".groups", lambda groups: groups - 1),
        (".groups", lambda groups: groups + 1),
        (".groups", None),
        (".zeros", lambda zeros: zeros[1:]),
        (".int4_scales", lambda scales: scales.int()),
        (".int4_scales", None),
        ("", lambda codes: codes.repeat(1, 1, 2)),
    ],
)
def test_a_damaged_matrix_is_named(part, damage, tmp_path):
    path, name = write_version_one(tiny(), tmp_path) / "model.safetensors", "model.layers.0.self_attn.q_proj.weight"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    whole = tensors.pop(name + part)
    save_file(tensors | ({name + part: damage(whole)} if damage else {}), path)
    with pytest.raises(sw.ShardwiseError, match=name):
        sw.LLM(tmp_path, tp=1)
