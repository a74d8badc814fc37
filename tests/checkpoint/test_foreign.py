"""Checkpoints of transformers-neuronx and DeepSpeed, laid out as those tools lay them out."""

import json

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.tensors.sources import whole
from support.foreign import save_as_deepspeed, save_as_neuronx
from support.models import PROMPT, assert_close, assert_folder_matches, edit_json, logits_of, tiny

KEYS = "pytorch_model.bin/key_to_filename.json"
DS_CONFIG = "ds_inference_config.json"
NORM = "model.norm.weight"


def tensors_in(folder, **overrides):
    source = ModelSource(str(folder))
    catalog = read_catalog(source, source.read_config(overrides))
    return {name: torch.from_numpy(each.read(whole(each.shape))) for name, each in catalog.items()}


@pytest.mark.parametrize(
    ("save", "family", "is_tied"), [(save_as_neuronx, "gpt2", True), (save_as_deepspeed, "qwen2", False)]
)
def test_llm_and_load_open_them(save, family, is_tied, tmp_path):
    model = tiny(family, tie_word_embeddings=is_tied)
    model.config.update({"architectures": [type(model).__name__], "tie_word_embeddings": True})  # the files decide
    assert_folder_matches(save(model, tmp_path), model, tp=3)
    with sw.load(tmp_path, tp=1) as handle:
        assert_close(handle(torch.tensor([PROMPT])).logits[0], logits_of(model, PROMPT))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        *((name, {}) for name in ("gptj", "opt", "bloom", "gpt_neox", "mixtral")),
    ],
)
def test_deepspeeds_pieces_join(family, changes, tmp_path):
    model = tiny(family, **changes)
    assert_close(tensors_in(save_as_deepspeed(model, tmp_path)), model.state_dict(), 0)


def test_fused_tensors_that_deepspeed_reorders_are_refused(tmp_path):
    with pytest.raises(sw.ShardwiseError, match=r"qkv_proj.*reordered"):
        tensors_in(save_as_deepspeed(tiny("phi3"), tmp_path))


def test_deepspeeds_pieces_need_the_right_config(llama, tmp_path):
    save_as_deepspeed(llama, tmp_path)
    with pytest.raises(sw.ShardwiseError, match=r"gate_proj.*don't add up"):
        tensors_in(tmp_path, intermediate_size=128)
    with pytest.raises(sw.ShardwiseError, match=r"layers\.1\..*no such tensor"):
        tensors_in(tmp_path, num_hidden_layers=1)
    (tmp_path / "config.json").unlink()
    with pytest.raises(sw.ShardwiseError, match="--config"):
        sw.LLM(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / DS_CONFIG, tp_size=3), "tp_size of 3"),
        (lambda folder: edit_json(folder / DS_CONFIG, parallelization="pp"), "'pp'"),
        (lambda folder: edit_json(folder / DS_CONFIG, checkpoints=["a.bin"]), "no valid entry"),
        (lambda folder: edit_json(folder / DS_CONFIG, checkpoints={"non_tp": [], "tp": ["../x.pt"]}), "in its folder"),
        (lambda folder: (folder / "tp_01_03.pt").unlink(), r"tp_01_03\.pt"),
        (lambda folder: torch.save({NORM: torch.ones(64)}, folder / "tp_01_07.pt"), f"differ in {NORM}"),
        (lambda folder: torch.save({"h.0.mlp.inter_w": torch.ones(1)}, folder / "tp_00_07.pt"), "kernel injection"),
    ],
)
def test_deepspeed_folders_that_cannot_be_read(damage, message, llama, tmp_path):
    damage(save_as_deepspeed(llama, tmp_path))
    with pytest.raises(sw.ShardwiseError, match=message):
        tensors_in(tmp_path)


def test_neuronx_files_that_stand_for_random_values(llama, tmp_path, caplog):
    save_as_neuronx(llama, tmp_path)
    for name, deviation in [("lm_head.weight", {"init_std": 0.25}), ("model.embed_tokens.weight", {})]:
        stated = {"torch_dtype": "float16", "shape": [101, 64]} | deviation
        (tmp_path / KEYS).with_name(f"{name}.empty_json").write_text(json.dumps(stated))
        edit_json(tmp_path / KEYS, **{name: f"{name}.empty_json"})
        values = tensors_in(tmp_path)[name]
        assert (values.dtype, values.std()) == (torch.float16, pytest.approx(stated.get("init_std", 1), 0.1))
    assert "random values" in caplog.text


def test_neuronx_files_that_cannot_be_read(llama, tmp_path):
    folder = save_as_neuronx(llama, tmp_path / "model")
    torch.save(torch.ones(64), tmp_path / "outside")
    torch.save(torch.nn.Identity(), folder / "pytorch_model.bin" / "module")
    refusals = {"../../outside": "in its folder", str(tmp_path / "outside"): "in its folder", None: "in its folder"}
    for filename, message in (refusals | {"absent": "absent", "module": "could run code"}).items():
        edit_json(folder / KEYS, **{NORM: filename})
        with pytest.raises(sw.ShardwiseError, match=message):
            tensors_in(folder)
