"""Ranks load what the last start found, and are kept only if the checkpoint still says the same."""

import os
import subprocess
import sys

import pytest
from peft import LoraConfig, get_peft_model
from transformers import OlmoConfig, OlmoForCausalLM

import shardwise as sw
from shardwise import native
from shardwise.checkpoint.source import ModelSource
from shardwise.frontend import last_start
from shardwise.frontend.engine_client import EngineClient
from shardwise.planning.model_config import ModelConfig
from support.models import PROMPT, assert_folder_matches, edit_json, saved, tiny
from support.processes import all_end


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/shardwise/starts"


@pytest.fixture
def loads(monkeypatch):
    """For each time that ranks get their jobs: whether the config was still unread, and their processes."""
    found, blueprints = [], []
    create, load = ModelConfig.__init__, EngineClient.load

    def creating(self, *arguments):
        create(self, *arguments)
        blueprints.append(self)

    def loading(self, jobs):
        found.append(("config" not in vars(blueprints[-1]), self.pool.pids))
        load(self, jobs)

    monkeypatch.setattr(ModelConfig, "__init__", creating)
    monkeypatch.setattr(EngineClient, "load", loading)
    return found


def were_early(loads):
    return [is_early for is_early, _ in loads]


def logits_from(folder, **options):
    with sw.LLM(folder, **{"tp": 2} | options) as llm:
        return llm.logits(PROMPT)


@pytest.mark.parametrize("case", ["plain", "quantized", "saved", "adapter", "draft", "stages", "random"])
def test_a_second_start_loads_early_and_gives_the_same_bits(case, llama_folder, tmp_path, loads):
    folder = llama_folder
    options = {
        "quantized": {"quantize": "int8"},
        "adapter": {"adapter": tmp_path / "adapter"},
        "draft": {"draft": llama_folder},
        "stages": {"tp": 1, "pp": 2},
        "random": {"random_weights": True},
    }.get(case, {})
    if case == "adapter":
        get_peft_model(tiny(), LoraConfig(init_lora_weights=False)).save_pretrained(options["adapter"])
    if case == "saved":
        with sw.LLM(llama_folder, tp=1, quantize="int4") as llm:
            llm.save(folder := tmp_path / "saved")
        loads.clear()
    assert logits_from(folder, **options).equal(logits_from(folder, **options))
    assert were_early(loads) == [False, True]


def test_the_layout_is_todays(llama, llama_folder, loads):
    logits_from(llama_folder, tp=1, max_context=32)
    assert_folder_matches(llama_folder, llama, tp=3)
    assert were_early(loads) == [False, True]


@pytest.mark.parametrize("changed", ["config", "weights", "sizes"])
def test_a_changed_checkpoint_gets_new_ranks(changed, tmp_path, loads):
    folder = saved(tiny(), tmp_path / "model")
    logits_from(folder)
    if changed == "config":  # ranks that load the old job see no fault
        model = tiny(rms_norm_eps=0.1)
        edit_json(folder / "config.json", rms_norm_eps=0.1)
    else:
        saved(model := tiny(seed=1, intermediate_size=96 if changed == "weights" else 50), folder)
    assert_folder_matches(folder, model)
    assert_folder_matches(folder, model)
    assert were_early(loads) == [False, True, False, True]


def test_a_checkpoint_that_has_gone_bad_is_refused_and_leaves_no_ranks(tmp_path, loads):
    folder = saved(tiny(), tmp_path / "model")
    logits_from(folder)
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(sw.ShardwiseError, match="no place"):
        sw.LLM(folder, tp=2)
    assert were_early(loads) == [False, True]
    assert all_end(loads[-1][1])


def test_ranks_that_came_before_the_download_are_replaced(tmp_path, loads, monkeypatch):
    folder = saved(model := tiny(), tmp_path / "model")
    logits_from(folder)
    away = (folder / "model.safetensors").rename(tmp_path / "away")
    read_config = ModelSource.read_config

    def fetching(*arguments):
        assert all_end(loads[-1][1])
        away.rename(folder / "model.safetensors")
        return read_config(*arguments)

    monkeypatch.setattr(ModelSource, "read_config", fetching)
    assert_folder_matches(folder, model)
    assert were_early(loads) == [False, True, False]


def test_new_ranks_repeat_no_notice(tmp_path, monkeypatch, caplog):
    folder = saved(tiny(), tmp_path / "model")
    logits_from(folder)
    saved(tiny(seed=1), folder)
    monkeypatch.setattr(native, "is_built", lambda: False)
    logits_from(folder)
    assert caplog.text.count("was not built") == 1


def test_the_note_goes_when_the_folder_holds_another_family(tmp_path, notes):
    logits_from(folder := saved(tiny(), tmp_path / "model"))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    OlmoForCausalLM(OlmoConfig(vocab_size=101, eos_token_id=2, **sizes)).save_pretrained(folder)
    sw.LLM(folder, tp=1).close()
    assert not list(notes.iterdir())


@pytest.mark.parametrize("fault", ["cut short", "another user's", "no folder"])
def test_notes_that_cannot_be_used_only_cost_the_head_start(fault, llama, llama_folder, notes, loads, monkeypatch):
    logits_from(llama_folder)
    [note] = notes.iterdir()
    if fault == "cut short":
        os.truncate(note, note.stat().st_size // 2)
    elif fault == "no folder":
        monkeypatch.setenv("XDG_CACHE_HOME", str(note))
    else:
        monkeypatch.setattr(os, "getuid", lambda: note.stat().st_uid + 1)
    assert_folder_matches(llama_folder, llama)
    assert were_early(loads) == [False, False]


def test_only_the_last_used_notes_are_kept(llama_folder, notes, loads, monkeypatch):
    monkeypatch.setattr(last_start, "_MOST_KEPT", 2)
    for dtype in ["float32", "bfloat16", "float32", "float16", "float32", "bfloat16"]:
        sw.LLM(llama_folder, tp=1, dtype=dtype).close()
    assert were_early(loads) == [False, False, True, False, True, False]
    assert len(list(notes.iterdir())) == 2


def test_a_new_process_sends_the_job_before_it_imports_torch_and_never_imports_peft(llama_folder):
    logits_from(llama_folder)
    script = """if True:
        import sys, shardwise as sw
        from shardwise.frontend.engine_client import Client
        load = Client.load
        Client.load = lambda *arguments: (print("torch" in sys.modules), load(*arguments))
        sw.LLM(sys.argv[1], tp=2).close()
        print("peft" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script, llama_folder], text=True).split() == ["False"] * 2
