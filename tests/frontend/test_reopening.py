"""A model that was opened before needs no transformers, and behaves exactly as at its first opening."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

import shardwise as sw
from shardwise.frontend.llm import engine_of
from shardwise.frontend.reopening import cache as opening_cache
from shardwise.frontend.reopening.tokenizer import LazyTokenizer
from support import tokenizers
from support.adapters import trained
from support.chats import STYLES, TOOLS, tokenizer_with
from support.gguf_files import converted, tokenizer_keys, write
from support.hub import running_hub
from support.models import PROMPT, SIZES, assert_matches, edit_json, saved, tiny
from support.published import publish
from support.vision import chat_with, picture, save_vision_model

VOCABULARY = 300  # so that some ids have no token
CHAT = [{"role": "system", "content": "Be brief ."}, {"role": "user", "content": "Ünï <|over|> DEF"}]
# What a user may see of a model, for this process and for a fresh one.
ANSWERS = f"""
def answers(llm):
    completions = [
        *llm.generate(["HI  🦜 DEF", ""], seed=1, max_tokens=24, logprobs=2),
        llm.chat({CHAT!r}, seed=2, max_tokens=24),
        llm.chat({CHAT!r}, tools={TOOLS!r}, seed=3, max_tokens=8),
        *llm.generate("a", regex="[a-f]{{3}}", seed=4),
        *llm.stream("b", seed=5, max_tokens=8, stop=["</s>", "ab"]),
    ]
    return repr([llm.max_context, *map(asdict, completions)])
"""
exec(ANSWERS, _made := {"asdict": asdict})
answers = _made["answers"]


def with_text(folder, family="llama", seed=0):
    tokenizer_with(STYLES["tagged JSON"]).save_pretrained(folder)
    saved(tiny(family, seed, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1), folder)
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 40, "eos_token_id": [1, *range(20, 30)]}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"typical_p": 0.5}))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("plain", *CHANGES):
        with_text(root / name)
    with_text(root / "warns")
    save_vision_model("qwen2_vl", root / "vision")
    edit_json(root / "warns/config.json", tie_word_embeddings=True, pad_token_id=-2)
    model, tokenizer = tiny(vocab_size=len(tokenizers.byte_level())), tokenizers.byte_level()
    metadata, tensors = converted(model)[:2]
    write(root / "model.gguf", metadata | tokenizer_keys(tokenizer, model="gpt2", pre="gpt-2"), tensors)
    trained(tiny(vocab_size=VOCABULARY), root / "adapter")
    tokenizer_with(STYLES["channels"], make=tokenizers.byte_fallback).save_pretrained(root / "tokenizer")
    publish(tiny(vocab_size=VOCABULARY), root / "gptq", {"quant_method": "gptq", "bits": 4, "group_size": 32})
    saved(tiny(), root / "nested", max_shard_size="200KB")
    index = root / "nested/model.safetensors.index.json"
    (root / "nested/inner").mkdir()
    for path in list(root.glob("nested/*.safetensors")):
        path.rename(root / "nested/inner" / path.name)
    index.write_text(index.read_text().replace('"model-', '"inner/model-'))
    time.sleep(2.1)  # newer files are not cached, since a change to them might not show
    return root


@pytest.fixture(autouse=True)
def cache(model_cache, monkeypatch):
    monkeypatch.setattr(opening_cache, "sys", SimpleNamespace(modules={}))  # as if transformers were not imported
    return model_cache


@pytest.fixture
def hits(monkeypatch):
    """For each opening, whether it came from the cache."""
    found, find = [], opening_cache.OpeningCache.find

    def noting(self):
        found.append(bool(reopened := find(self)))
        return reopened

    monkeypatch.setattr(opening_cache.OpeningCache, "find", noting)
    return found


def answers_of(model, **options):
    with sw.LLM(model, **{"tp": 1} | options) as llm:
        return answers(llm)


def in_fresh_process(model, options, code):
    """What it prints. It fails if the caller has imported torch or transformers."""
    script = f"""import sys, shardwise as sw\nfrom dataclasses import asdict\n{ANSWERS}
with sw.LLM({str(model)!r}, **{options!r}) as llm:
    print({code})
assert not {{"torch", "transformers"}} & set(sys.modules)"""
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


CASES = {
    "folder": ("plain", {}),
    "gguf": ("model.gguf", {}),
    "quantize": ("plain", {"quantize": "int4"}),
    "adapter": ("plain", {"adapter": "adapter"}),
    "tokenizer": ("gptq", {"tokenizer": "tokenizer"}),
    "draft": ("plain", {"draft": "warns"}),
    "stages": ("plain", {"pp": 2, "tp": 1}),
    "random": ("plain", {"random_weights": True, "config_overrides": {"eos_token_id": 5}}),
}


@pytest.mark.slow
@pytest.mark.sweep("folder|gguf")
@pytest.mark.parametrize("case", CASES)
def test_a_second_start_answers_alike_without_torch_or_transformers(case, models, monkeypatch):
    monkeypatch.chdir(models)
    name, options = CASES[case][0], {"tp": 2} | CASES[case][1]
    first = answers_of(name, **options)
    assert in_fresh_process(name, options, "answers(llm)") == first


@pytest.mark.exhaustive
def test_adapters_are_not_confused_from_one_start_to_the_next(models, hits, tmp_path):
    def logits_with(**adapters):
        with sw.LLM(models / "plain", tp=1, adapters=adapters) as llm:
            return [llm.logits([3, 4, 5], adapter=name).tolist() for name in "ab"]

    first, second = models / "adapter", tmp_path / "second"
    trained(tiny(vocab_size=VOCABULARY), second, r=2)
    time.sleep(2.1)
    a, b = logits_with(a=first, b=second)
    assert a != b
    assert logits_with(a=first, b=second) == [a, b]
    assert logits_with(b=first, a=second) == [b, a]
    shutil.copytree(first, second, dirs_exist_ok=True)
    assert logits_with(a=first, b=second) == [a, a]
    assert hits == [False, True, False, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", SIZES)
def test_every_family_reopens(family, tmp_path):
    folder = saved(tiny(family), tmp_path / "model")
    time.sleep(2.1)
    code = f"llm.generate({PROMPT}, max_tokens=4, logprobs=2)"
    with sw.LLM(folder, tp=1) as llm:
        first = str(eval(code, {"llm": llm}))
    assert in_fresh_process(folder, {"tp": 1}, code) == first


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
@pytest.mark.long
def test_a_vision_model_needs_transformers_only_for_an_image(family, cache, tmp_path):
    save_vision_model(family, folder := tmp_path / "model")
    time.sleep(2.1)
    script = f"""import shutil, sys, shardwise as sw
with sw.LLM({str(folder)!r}, tp=1, token="hf_secret") as llm:
    print(llm.chat({chat_with("Hi")!r}, seed=1, max_tokens=8, logprobs=2))
    print(bool({{"torch", "transformers"}} & set(sys.modules)))
    if sys.argv[1] == "second":
        shutil.rmtree({str(folder)!r})
    print(llm.chat({chat_with("Hi", picture())!r}, seed=1, max_tokens=8, logprobs=2))
    llm.save({str(tmp_path)!r} + "/" + sys.argv[1])"""
    runs = "first", "second"
    first, second = (subprocess.check_output([sys.executable, "-c", script, run], text=True) for run in runs)
    assert first.replace("\nTrue\n", "\nFalse\n") == second != first
    first, second = ({path.name: path.read_bytes() for path in (tmp_path / run).iterdir()} for run in runs)
    assert first == second
    assert not any(b"hf_secret" in path.read_bytes() for path in cache.iterdir())


def test_nothing_of_the_tower_of_a_draft_is_kept(models, hits, cache):
    for _ in range(2):
        sw.LLM(models / "vision", draft=models / "vision", tp=1, token="hf_secret").close()
    assert hits == [False, True]
    assert not any(b"hf_secret" in path.read_bytes() for path in cache.iterdir())


@pytest.mark.exhaustive
@pytest.mark.long
def test_the_command_makes_an_entry_and_then_uses_it(models):
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("shardwise")]
    command += ["chat", models / "plain", "--seed", "1", "--max-tokens", "9", "--tp", "2"]
    first, second = (subprocess.run(command, input="Hi\nMore\n", text=True, capture_output=True) for _ in range(2))
    assert first.stdout == second.stdout != ""
    for library in ("torch", "transformers"):
        assert [f" {library}\n" in each.stderr for each in (first, second)] == [True, False]


def test_warnings_are_repeated_and_the_real_tokenizer_is_at_hand(models, hits, caplog, tmp_path, monkeypatch):
    from transformers.utils import logging

    logging.warning_once.cache_clear()
    monkeypatch.setattr(logging.get_logger(), "propagate", True)
    seen = []
    for run, tp in enumerate([1, 2]):
        caplog.clear()
        with sw.LLM(models / "warns", tp=tp) as llm:
            messages = [each.message for each in dict.fromkeys(caplog.records)]  # some are caught twice
            assert type(llm.tokenizer) is PreTrainedTokenizerFast
            llm.save(folder := tmp_path / str(run))
            llm.tokenizer.chat_template = "{{ messages[-1].content }}!"
            llm.tokenizer.add_tokens(["Ünï"])
            ids = llm.chat(CHAT, max_tokens=1).prompt_token_ids
        seen.append([messages, ids, {path.name: path.read_bytes() for path in folder.iterdir()}])
    assert hits == [False, True]
    assert seen[0] == seen[1]
    assert all(word in "".join(seen[1][0]) for word in ("ties", "typical_p", "pad_token_id"))


def _replace_weights(folder):
    path = folder / "model.safetensors"
    status, content = path.stat(), (with_text(folder.with_name("other"), seed=1) / path.name).read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _add_template(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(STYLES["channels"])


CHANGES = {
    "weights": _replace_weights,
    "template": lambda folder: (folder / "chat_template.jinja").write_text(STYLES["channels"]),
    "added-template": _add_template,
    "config": lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.5),
    "vocabulary": lambda folder: tokenizer_with(STYLES["Python"], False).save_pretrained(folder),
    "deleted": lambda folder: (folder / "generation_config.json").unlink(),
    "added-adapter": lambda folder: shutil.copytree(folder.with_name("adapter"), folder, dirs_exist_ok=True),
}


@pytest.mark.sweep("weights|added-template")
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_read_again(change, models, hits, monkeypatch):
    before = answers_of(folder := models / change)
    assert answers_of(folder) == before
    CHANGES[change](folder)
    after = answers_of(folder)
    assert hits == [False, True, False]
    monkeypatch.setenv("SHARDWISE_CACHE_GB", "0")
    assert after == answers_of(folder) != before


@pytest.mark.exhaustive
def test_changed_weights_in_a_subfolder_are_read_again(models, hits):
    for _ in range(2):
        sw.LLM(models / "nested", tp=1).close()
    for path in saved(other := tiny(seed=1), models / "other-shards", max_shard_size="200KB").glob("*.safetensors"):
        shutil.copy(path, models / "nested/inner")
    with sw.LLM(models / "nested", tp=1) as llm:
        assert_matches(llm, other)
    assert hits == [False, True, False]


def test_other_options_other_libraries_and_a_cut_entry_miss(models, hits, cache, tmp_path, monkeypatch):
    def is_hit(**options):
        sw.LLM(models / "plain", **{"tp": 1} | options).close()
        return hits[-1]

    assert [is_hit(), is_hit(kv_cache_tokens=256)] == [False, True]
    for options in ({"dtype": "bfloat16"}, {"config_overrides": {"eos_token_id": 2}}, {"tokenizer": models / "warns"}):
        assert not is_hit(**options)
    for entry in cache.glob("?" * 64):
        os.truncate(entry, entry.stat().st_size - 1)
    assert [is_hit(), is_hit()] == [False, True]
    (tmp_path / "mistral_common.py").touch()  # which makes transformers choose another tokenizer
    time.sleep(0.02)
    monkeypatch.setattr(sw, "_IMPORTED_NS", time.time_ns())
    monkeypatch.syspath_prepend(tmp_path)
    assert [is_hit(), is_hit()] == [False, True]


@pytest.mark.exhaustive
def test_a_program_that_imported_transformers_does_not_use_the_entry(models, hits, monkeypatch):
    sw.LLM(models / "plain", tp=1).close()
    monkeypatch.setattr(opening_cache, "sys", sys)
    with sw.LLM(models / "plain", tp=1) as llm:
        assert not isinstance(engine_of(llm).prompts.tokenizer, LazyTokenizer)
    assert hits == [False, False]


@pytest.mark.slow
@pytest.mark.sweep("adapter")
@pytest.mark.parametrize("role", ["model", "adapter", "tokenizer"])
def test_a_new_commit_on_the_hub_is_fetched(role, models, hits, cache, tmp_path, monkeypatch):
    old, new = models / ("adapter" if role == "adapter" else "plain"), tmp_path / "new"
    if role == "adapter":
        trained(tiny(vocab_size=VOCABULARY), new, r=2)
    else:
        CHANGES["vocabulary"](with_text(new, seed=1))
    options = {"model": models / "plain", role: "owner/repo", "token": "hf_secret"}
    with running_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos["owner/repo"] = old
        before = answers_of(**options)
        assert answers_of(**options) == before
        hub.repos["owner/repo"], hub.commit = new, "b" * 40
        after = answers_of(**options)
    assert hits == [False, True, False]
    assert after == answers_of(**options | {role: new}) != before
    assert not any(b"hf_secret" in path.read_bytes() for path in cache.iterdir())
