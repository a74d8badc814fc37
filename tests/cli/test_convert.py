"""`shardwise convert`."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from support import tokenizers
from support.foreign import save_as_deepspeed, save_as_neuronx
from support.models import PROMPT, assert_close, logits_of, saved, tiny


def convert(*arguments):
    assert "Wrote" in CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False).stdout


def in_transformers(folder, model):
    loaded, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return loaded


def other_family(name):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    builders = {
        "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)),
        "olmoe": lambda: transformers.OlmoeForCausalLM(
            transformers.OlmoeConfig(vocab_size=101, num_experts=8, tie_word_embeddings=True, **sizes)
        ),
        "bare": lambda: tiny().model,
    }
    model = builders[name]()
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "int4"), ("mixtral", "int8"), ("phi3", "fp8")])
def test_it_quantizes_as_loading_does(family, kind, tmp_path):
    source, folder = saved(tiny(family), tmp_path / "source"), tmp_path / "converted"
    convert(source, first := tmp_path / "first", "--quantize", kind, "--dtype", "bfloat16")
    with pytest.raises(ValueError, match="only copy"):
        convert(first, first, "--random-weights")
    convert(first, folder)
    with sw.LLM(source, tp=2, quantize=kind, dtype="bfloat16") as rounding, sw.LLM(folder, tp=2) as converted:
        assert torch.equal(converted.logits(PROMPT), rounding.logits(PROMPT))
        assert converted.ranks[0].weight_bytes == rounding.ranks[0].weight_bytes


def test_it_joins_deepspeeds_pieces_by_another_folders_config(text_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    (save_as_deepspeed(model, tmp_path / "pieces") / "config.json").unlink()
    convert(tmp_path / "pieces", tmp_path / "joined", "--config", text_folder)
    assert_close(in_transformers(tmp_path / "joined", model).state_dict(), model.state_dict(), 0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "joined").chat_template == tokenizers.TEMPLATE


@pytest.mark.parametrize("name", ["vit", "olmoe", "bare"])
def test_it_joins_any_model_and_changes_its_dtype(name, tmp_path):
    model = other_family(name)
    model.config.architectures = [type(model).__name__]
    (save_as_neuronx(model, tmp_path / "pieces") / "preprocessor_config.json").write_text("{}")
    convert(tmp_path / "pieces", tmp_path / "joined", "--dtype", "float16")
    assert_close(in_transformers(tmp_path / "joined", model).state_dict(), model.half().state_dict(), 0)
    assert (tmp_path / "joined" / "preprocessor_config.json").exists()
    if name != "bare":
        with pytest.raises(ValueError, match="optimized families"):
            convert(tmp_path / "pieces", tmp_path / "joined", "--quantize", "int8")


def test_random_weights_are_those_that_llm_makes(llama, tmp_path):
    llama.config.save_pretrained(tmp_path / "config")
    convert(tmp_path / "config", tmp_path / "random", "--random-weights", "--config-overrides", '{"vocab_size": 150}')
    with sw.LLM(tmp_path / "config", tp=2, random_weights=True, config_overrides={"vocab_size": 150}) as llm:
        assert_close(llm.logits(PROMPT), logits_of(in_transformers(tmp_path / "random", llama), PROMPT), 1e-5)


def test_random_weights_for_any_model(tmp_path):
    model = other_family("vit")
    (saved(model, tmp_path / "config") / "model.safetensors").rename(tmp_path / "original")
    convert(tmp_path / "config", tmp_path / "random", "--random-weights")
    assert load_file(tmp_path / "random" / "model.safetensors").keys() == load_file(tmp_path / "original").keys()
    logits = in_transformers(tmp_path / "random", model)(torch.rand(1, 3, 32, 32)).logits
    assert 0 < logits.abs().max() < 10
