"""Plain LoRA adapters, against PEFT's unmerged model."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from support.adapters import TIED, USUAL, other_family, trained
from support.models import PROMPT, assert_close, assert_matches, edit_json, logits_of, saved, tiny
from support.tokenizers import VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied tables and Conv1D

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def usual(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, trained(llama, folder, modules_to_save=["lm_head"])


@pytest.fixture
def adapter(usual, tmp_path):
    return shutil.copytree(usual[0], tmp_path / "adapter")


CASES = {
    "rslora": ("llama", {}, {"use_rslora": True}),
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"1\.mlp.down_proj": 40}}),
    "some layers": ("llama", {}, {"layers_to_transform": 1, "exclude_modules": ["o_proj"]}),
    "regex": ("llama", {}, {"target_modules": r".*0\.mlp\.(gate|up)_proj"}),
    "own head": ("llama", TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "own table": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "own tied table": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied update": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "scaled table": ("gemma3_text", {}, {"target_modules": ["embed_tokens", "k_proj"]}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "bias": "all", "lora_bias": True}),
    "new biases": ("llama", TIED, {"target_modules": ["k_proj", "o_proj", "up_proj", "lm_head"], "lora_bias": True}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "lora_only"}),
    "fused": ("phi3", {}, {"target_modules": "all-linear"}),
    "fused by head": ("gpt_neox", {}, {"target_modules": ["query_key_value"]}),
    "beside experts": ("mixtral", {}, {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize(("case", "pp"), [*((case, 1) for case in CASES), ("own head", 2), ("conv1d", 2)])
def test_the_answers_are_pefts(case, pp, tmp_path):
    family, changes, settings = CASES[case]
    base = tiny(family, **changes)
    expected = trained(base, tmp_path / "adapter", **settings)
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=2, pp=pp) as llm:
        assert_matches(llm, expected, new_tokens=2)


def test_a_saved_or_converted_folder_holds_the_merged_model(tmp_path):
    base = tiny(**TIED)
    expected = trained(base, tmp_path / "adapter", target_modules=["embed_tokens", "q_proj"])
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=3, backend="reference") as llm:
        llm.save(tmp_path / "saved")
    assert (
        invoke("convert", tmp_path / "base", tmp_path / "converted", "--adapter", tmp_path / "adapter").exit_code == 0
    )
    for name in ("saved", "converted"):
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(logits_of(merged, PROMPT), logits_of(expected, PROMPT))


def test_quantize_rounds_the_merged_weights(llama_folder, usual, tmp_path):
    assert invoke("convert", llama_folder, tmp_path / "merged", "--adapter", usual[0]).exit_code == 0
    with (
        sw.LLM(llama_folder, adapter=usual[0], quantize="int8", tp=2) as adapted,
        sw.LLM(tmp_path / "merged", quantize="int8", tp=2) as merged,
    ):
        assert torch.equal(adapted.logits(PROMPT), merged.logits(PROMPT))


def test_another_family(tmp_path):
    base = other_family()
    expected = trained(base, tmp_path / "adapter", target_modules=["embed_tokens", "q_proj", "down_proj"])
    with sw.LLM(saved(base, tmp_path / "base"), adapter=tmp_path / "adapter", tp=2) as llm:
        assert_matches(llm, expected, new_tokens=2)
        llm.save(tmp_path / "saved")
    assert (
        invoke("convert", tmp_path / "base", tmp_path / "converted", "--adapter", tmp_path / "adapter").exit_code == 0
    )
    for name in ("saved", "converted"):
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(logits_of(merged, PROMPT), logits_of(expected, PROMPT))


def test_a_bin_file_on_the_hub(llama_folder, usual, tmp_path, monkeypatch):
    snapshot = shutil.copytree(usual[0], tmp_path / "models--tests--lora/snapshots" / ("a" * 40))
    torch.save(load_file(snapshot / WEIGHTS), snapshot / "adapter_model.bin")
    (snapshot / WEIGHTS).unlink()
    (tmp_path / "models--tests--lora/refs").mkdir()
    (tmp_path / "models--tests--lora/refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with sw.LLM(llama_folder, adapter="tests/lora", cache_dir=tmp_path, tp=2) as llm:
        assert_matches(llm, usual[1], new_tokens=2)


def test_an_adapter_in_the_models_place_or_folder(llama_folder, usual, adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/moved/away")
    with pytest.raises(sw.ShardwiseError, match=r"/moved/away does not exist\. Give the base model"):
        sw.LLM(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    with pytest.raises(sw.ShardwiseError, match="its own base"):
        sw.LLM(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(llama_folder))
    shutil.copy(llama_folder / "config.json", adapter)  # as some trainers do
    with sw.LLM(adapter) as llm:
        assert_matches(llm, usual[1], new_tokens=2)
    assert invoke("plan", adapter).exit_code == 0
    assert invoke("convert", adapter, adapter.parent / "merged").exit_code == 0
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter.parent / "merged"))
    assert "own folder" in str(invoke("convert", adapter, adapter.parent / "merged").exception)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/moved/away")
    shutil.copytree(llama_folder, adapter, dirs_exist_ok=True)
    for given in (None, adapter):
        with sw.LLM(adapter, adapter=given) as llm:
            assert_matches(llm, usual[1], new_tokens=2)


def test_an_adapter_on_top_of_another(llama_folder, usual, adapter, tmp_path):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(llama_folder))
    expected = trained(copy.deepcopy(usual[1]).merge_and_unload(), tmp_path / "second", target_modules=["q_proj"])
    edit_json(tmp_path / "second/adapter_config.json", base_model_name_or_path=str(adapter))
    with sw.LLM(tmp_path / "second") as llm:
        assert_matches(llm, expected, new_tokens=2)


def test_biases_that_the_config_has_no_place_for_are_not_lost_in_a_save(tmp_path):
    for name, base in [("fast", tiny()), ("other", other_family())]:
        trained(base, tmp_path / name / "adapter", lora_bias=True)
        assert "lora_bias" in refusal(saved(base, tmp_path / name / "base"), tmp_path / name / "adapter")


def refusal(model, adapter, *flags):
    error = invoke("convert", model, adapter.parent / "merged", "--adapter", adapter, *flags).exception
    assert isinstance(error, sw.ShardwiseError)
    return str(error)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "OF_THE_FUTURE"}, "OF_THE_FUTURE"),
        ({"use_dora": True}, "nothing for model.layers.0.self_attn.q_proj.lora_magnitude_vector"),
        ({"use_dora": True, "target_modules": ["q_proj"]}, "which the model lacks"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [0]}, "trainable_tokens_delta"),
        ({"of_the_future": 0}, "of_the_future"),
        ({"r": 8}, "rank_pattern"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"target_modules": ["nothing"]}, "target_modules"),
        ({"target_modules": "("}, "not valid"),
        ({"layers_to_transform": [0]}, "layers.1"),
        ({"target_modules": [*USUAL["target_modules"], "k_proj"]}, "nothing for model.layers.0.self_attn.k_proj"),
        ({"modules_to_save": ["lm_head", "embed_tokens"]}, "nothing for model.embed_tokens"),
    ],
)
def test_settings_are_refused_by_name(llama_folder, adapter, changes, named):
    edit_json(adapter / "adapter_config.json", **changes)
    assert named in refusal(llama_folder, adapter)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda old: {}, "matches nothing"),
        (lambda old: {name.replace("layers", "blocks"): each for name, each in old.items()}, "the model lacks"),
        (lambda old: {name: each for name, each in old.items() if name != f"{Q_PROJ}.lora_B.weight"}, "one B"),
        (lambda old: old | {f"{Q_PROJ}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        (lambda old: old | {f"{Q_PROJ}.lora_B.bias": torch.ones(64)}, "lora_bias"),
        (lambda old: old | {"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight"),
        (lambda old: old | {"base_model.model.lm_head.weight": torch.ones(103, 64)}, "added tokens"),
    ],
)
def test_tensors_are_refused_by_name(llama_folder, adapter, edit, named):
    save_file(edit(load_file(adapter / WEIGHTS)), adapter / WEIGHTS)
    assert named in refusal(llama_folder, adapter)


def test_what_takes_no_adapter_says_so(llama_folder, adapter, tmp_path):
    assert "random_weights" in refusal(llama_folder, adapter, "--random-weights")
    assert "adapter must be" in refusal(llama_folder, tmp_path / "absent")
    assert "--adapter" in str(invoke("verify", llama_folder, "--adapter", adapter).exception)
    assert invoke("plan", llama_folder, "--adapter", adapter).exit_code == 0
    edit_json(adapter / "adapter_config.json", alora_invocation_tokens=[3])
    assert "alora_invocation_tokens" in str(invoke("plan", llama_folder, "--adapter", adapter).exception)


def test_the_adapters_tokenizer_and_generation_settings_are_used(text_folder, tmp_path):
    trained(AutoModelForCausalLM.from_pretrained(text_folder), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(text_folder)
    tokenizer.chat_template = "{% for m in messages %}as trained: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=list(range(VOCABULARY))).save_pretrained(tmp_path)
    for given, is_adapters in [(None, True), (text_folder, False)]:
        with sw.LLM(text_folder, tp=1, adapter=tmp_path, tokenizer=given) as llm:
            assert ("as trained" in llm.tokenizer.chat_template) == is_adapters
            assert llm.generate(PROMPT, max_tokens=3)[0].finish_reason == "stop"
