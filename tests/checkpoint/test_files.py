"""Checkpoints as users really have them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.models import PROMPT, assert_close, assert_folder_matches, edit_json, logits_of, saved, tiny


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "a model é")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited")
    (folder / "edited").rename(folder / "model.safetensors")


def to_bin(folder, state, **options):
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin", **options)
    return folder / "pytorch_model.bin"


def assert_refused(folder, *named):
    with pytest.raises(sw.ShardwiseError) as caught:
        sw.LLM(folder, tp=2)
    for text in named:
        assert text in str(caught.value)


@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_tied_weights_are_held_once_under_either_name(kept, tmp_path):
    model = tiny(tie_word_embeddings=True)

    def rename(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": table for name in kept})

    edit_tensors(saved(model, tmp_path), rename)
    assert_folder_matches(tmp_path, model)
    with sw.LLM(tmp_path, tp=1) as llm:
        assert llm.ranks[0].weight_bytes == 4 * model.num_parameters()


def test_a_tie_that_the_weights_contradict_is_undone_as_in_transformers(folder, llama, caplog):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_folder_matches(folder, llama)
    assert "they differ" in caplog.text


@pytest.mark.parametrize("bare", [False, True])
def test_gpt2_with_or_without_its_prefix_and_with_old_masks(bare, tmp_path):
    model, prefix = tiny("gpt2"), "" if bare else "transformer."
    masks = {
        f"{prefix}h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(),
        f"{prefix}h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    edit_tensors(saved(model.transformer if bare else model, tmp_path), lambda tensors: tensors.update(masks))
    assert_folder_matches(tmp_path, model)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{prefix}h.1.attn.c_attn.bias"))
    assert_refused(tmp_path, "h.1.attn.c_attn.bias")


def test_old_rotary_buffers_are_passed_over(folder, llama):
    names = [f"model.layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached")]
    edit_tensors(folder, lambda tensors: tensors.update(dict.fromkeys(names, torch.ones(8))))
    assert_folder_matches(folder, llama)


def test_a_tensor_that_the_config_has_no_place_for(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}))
    assert_refused(folder, "model.layers.0.self_attn.q_proj.bias")


def test_a_shape_that_disagrees_with_the_config(folder):
    edit_json(folder / "config.json", intermediate_size=80)
    assert_refused(folder, "mlp.down_proj.weight", "[64, 96]", "[64, 80]")


def test_an_integer_weight(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].char()}))
    assert_refused(folder, "lm_head.weight", "int8")


def test_safetensors_shards_among_other_files(llama, tmp_path):
    saved(llama, tmp_path, max_shard_size="120KB")
    save_file({"layers.0.wq": torch.ones(3)}, tmp_path / "consolidated.safetensors")
    assert_folder_matches(tmp_path, llama)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_refused(tmp_path, "no index", "model-00001")


def test_bin_shards_beside_training_arguments(folder, llama):
    (folder / "model.safetensors").unlink()
    state = llama.state_dict()
    files = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save(range(3), folder / "training_args.bin")
    assert_folder_matches(folder, llama)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox", "gpt2"])
def test_a_state_dict_saved_by_torch_with_its_views(family, zipped, tmp_path):
    model = tiny(family)
    state = model.state_dict()
    for index, (name, tensor) in enumerate(list(state.items())):
        if tensor.ndim == 2 and index % 2:
            state[name] = tensor.T.contiguous().T
        elif tensor.ndim < 3:
            state[name] = torch.cat([tensor, tensor], dim=-1)[..., tensor.shape[-1] :]
    to_bin(saved(model, tmp_path), state, _use_new_zipfile_serialization=zipped)
    assert_folder_matches(tmp_path, model)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_runs_no_code(folder, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    to_bin(folder, {"lm_head.weight": Payload()}, _use_new_zipfile_serialization=zipped)
    assert_refused(folder, "pytorch_model.bin")
    assert not (folder / "made").exists()


@pytest.mark.parametrize("kept", [0, 5, 200, 100_000, -1])
@pytest.mark.parametrize("kind", ["safetensors", "zip", "flat"])
def test_a_file_cut_short(folder, llama, kind, kept):
    path = folder / "model.safetensors"
    if kind != "safetensors":
        path = to_bin(folder, llama.state_dict(), _use_new_zipfile_serialization=kind == "zip")
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(folder, path.name, "cut short")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        ("model.safetensors", "<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        ("config.json", "{", "not a JSON object"),
        ("generation_config.json", "[]", "not a JSON object"),
        ("generation_config.json", '{"top_p": 7}', "top_p"),
    ],
)
def test_a_file_that_is_something_else(folder, name, content, cause):
    (folder / name).write_text(content)
    assert_refused(folder, name, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(folder, llama, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_folder_matches(folder, llama)


def test_paths_that_are_no_model(tmp_path, llama_folder):
    assert_refused(tmp_path, "config.json")
    assert_refused(tmp_path / "absent", "absent", "does not exist")
    assert_refused(llama_folder / "config.json", "is a file")


def test_old_and_new_spellings_of_a_config_agree(tmp_path):
    model = tiny(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0})
    path = saved(model, tmp_path) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"], config["dtype"], config["head_dim"]
    path.write_text(json.dumps(config | {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 4.0}}))
    assert_folder_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({"rope_theta": 50.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}},
        ),
        ({"num_hidden_layers": 1}, {"num_hidden_layers": 1}),
    ],
)
def test_config_overrides(llama, llama_folder, overrides, meaning):
    model = tiny(**meaning)
    model.load_state_dict(llama.state_dict(), strict=False)
    assert_folder_matches(llama_folder, model, config_overrides=overrides)


def test_an_override_that_the_config_lacks(llama_folder):
    with pytest.raises(ValueError, match="n_layers"):
        sw.LLM(llama_folder, config_overrides={"n_layers": 1})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_converting_while_loading_rounds_as_torch_does(llama_folder, dtype, tmp_path):
    rounded = AutoModelForCausalLM.from_pretrained(llama_folder, dtype=dtype)
    with sw.LLM(llama_folder, tp=2, dtype=dtype) as converted, sw.LLM(saved(rounded, tmp_path), tp=2) as stored:
        assert torch.equal(converted.logits(PROMPT), stored.logits(PROMPT))
    with sw.LLM(tmp_path, tp=2, dtype="float32") as widened:
        assert_close(widened.logits(PROMPT), logits_of(rounded.float(), PROMPT))


def test_random_weights_need_no_files_and_no_particular_rank_count(tmp_path):
    tiny("gpt2").config.save_pretrained(tmp_path)
    with sw.LLM(tmp_path, tp=1, random_weights=True) as one, sw.LLM(tmp_path, tp=3, random_weights=True) as three:
        assert_close(one.logits(PROMPT), three.logits(PROMPT))
        assert one.logits(PROMPT).std() > 0.05


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"transformers_weights": "other.safetensors"}),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}),
    ],
)
def test_an_edited_config_means_what_it_means_to_transformers(family, changes, tmp_path):
    model = tiny(family)
    other = saved(tiny(family, seed=1, rms_norm_eps=0.5), tmp_path / "other")
    (other / "model.safetensors").rename(tmp_path / "other.safetensors")
    (other / "config.json").rename(tmp_path / "config.4.0.0.json")
    edit_json(saved(model, tmp_path) / "config.json", **changes)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not torch.allclose(logits_of(theirs, PROMPT), logits_of(model, PROMPT), atol=0.01)
    assert_folder_matches(tmp_path, theirs)


def test_overriding_the_layer_count_keeps_the_layer_types(tmp_path):
    types = ["sliding_attention", "full_attention", "full_attention"]
    window = {"use_sliding_window": True, "sliding_window": 4}
    longer, model = (tiny("qwen3", num_hidden_layers=count, layer_types=types[:count], **window) for count in (3, 2))
    model.load_state_dict(longer.state_dict(), strict=False)
    assert_folder_matches(saved(longer, tmp_path), model, config_overrides={"num_hidden_layers": 2})


def test_an_override_wins_over_any_spelling_in_the_file(tmp_path):
    model = tiny("bloom")
    edit_json(saved(model, tmp_path) / "config.json", n_embed=32, num_attention_heads=2)
    assert_folder_matches(tmp_path, model, config_overrides={"hidden_size": 64, "n_head": 8})


def test_a_hub_model_that_is_only_partly_cached_says_so_offline(llama, llama_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--tests--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    for name in ("config.json", "model.safetensors"):
        with pytest.raises(sw.ShardwiseError, match=f"hub cannot be reached, and the cache lacks {name}"):
            sw.LLM("tests/tiny", cache_dir=tmp_path)
        shutil.copy(llama_folder / name, snapshot)
    assert_folder_matches("tests/tiny", llama, cache_dir=tmp_path)
    assert "lacks generation_config.json" in caplog.text
    assert "without a tokenizer" in caplog.text


def test_an_adapter_is_not_silently_left_out(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "adapter_config.json")


def test_another_tasks_head_is_passed_over_with_a_notice(folder, llama, caplog):
    head = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    edit_tensors(folder, lambda tensors: tensors.update(head))
    assert_folder_matches(folder, llama)
    assert "does not use v_head.summary" in caplog.text


def test_names_behind_a_wrapper(folder, llama):
    path = to_bin(folder, {f"module._orig_mod.{name}": tensor for name, tensor in llama.state_dict().items()})
    assert_folder_matches(folder, llama)
    torch.save({f"student.{name}": tensor for name, tensor in llama.state_dict().items()}, path)
    assert_refused(folder, "It holds student.model.embed_tokens.weight")


def test_a_damaged_or_missing_vocabulary(text_folder, tmp_path):
    folder = shutil.copytree(text_folder, tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    assert_refused(folder, "tokenizer.json is not a JSON object")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert_refused(folder, "no vocabulary")
