"""Exporting a prompt's cache, and going on from it elsewhere."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, save

import shardwise as sw
from shardwise.frontend import cache_files
from support.cache_files import metadata_of, with_tokens
from support.editing import change_one_row
from support.models import PROMPT, assert_close, greedy, saved, tiny
from support.processes import cpu_ticks

LONG = [(5 * index * index + index) % 101 for index in range(150)]
FIRST_VERSION = Path(__file__).with_name("cache_version_1.safetensors")


@pytest.fixture(scope="module")
def three(llama_folder):
    """Its cache is split by position."""
    with sw.LLM(llama_folder, tp=3) as running:
        yield running


def assert_goes_on(importer, data, expected):
    """`expected` follows the cache's own prompt."""
    *start, last = load(data)["tokens"].tolist()
    disguised = [*((token + len(start)) % 100 + 1 for token in start), last]
    assert importer.import_cache(with_tokens(data, disguised)) == disguised
    assert importer.generate(disguised, max_tokens=len(expected))[0].token_ids == expected


@pytest.mark.parametrize("length", [1, 2, 16, 17, 48, 49, 150])
def test_an_export_at_two_ranks_goes_on_at_three_and_back(llm, three, llama, length):
    expected = greedy(llama, LONG[:length], 12)
    assert_goes_on(three, llm.export_cache(LONG[:length]), expected)
    assert_goes_on(llm, three.export_cache(LONG[:length]), expected)


def test_the_file_holds_the_keys_and_values_of_transformers(three, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.frontend.cache_files._PIECE_ITEMS", 1)
    path = tmp_path / "cache.safetensors"
    assert three.export_cache(LONG, path) is None
    tensors, theirs = load_file(path), llama(torch.tensor([LONG])).past_key_values.layers
    for index, layer in enumerate(theirs):
        assert_close(tensors[f"keys.{index}"], layer.keys[0].transpose(0, 1))
        assert_close(tensors[f"values.{index}"], layer.values[0].transpose(0, 1))
    assert safe_open(path, "pt").metadata()["shardwise_cache"] == "1"
    assert three.import_cache(str(path)) == LONG
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("family", "both", "one", "other"),
    [
        ("llama", {"kv_dtype": "int8"}, {"tp": 1, "pp": 2}, {"tp": 3, "backend": "reference"}),
        ("gpt2", {"kv_dtype": "fp8", "quantize": "int4"}, {"tp": 3}, {"tp": 1, "pp": 2, "dp": 2}),
        ("mistral", {"dtype": "bfloat16", "attention": {"window": 9}}, {"tp": 1}, {"tp": 1, "draft": "ngram"}),
    ],
)
def test_other_layouts_and_kinds_of_cache(tmp_path, family, both, one, other):
    folder = saved(tiny(family), tmp_path)
    with sw.LLM(folder, **both, **one) as exporter, sw.LLM(folder, **both, **other) as importer:
        assert_goes_on(importer, exporter.export_cache(LONG), exporter.generate(LONG, max_tokens=6)[0].token_ids)


def test_a_chat_goes_on_from_its_earlier_turns(text_llm):
    chat = [{"role": "user", "content": "Hello there"}]
    assert text_llm.import_cache(text_llm.export_cache(chat)) == text_llm.chat(chat, max_tokens=1).prompt_token_ids


def test_transfers_wait_for_room_and_give_it_back(llama_folder, llama):
    with sw.LLM(llama_folder, pp=2, kv_cache_tokens=160) as llm:
        with llm.stream(PROMPT, max_tokens=100) as running:
            assert_goes_on(llm, data := llm.export_cache(LONG), greedy(llama, LONG, 4))
            assert sum(len(piece.token_ids) for piece in running) == 100
        with pytest.raises(sw.ShardwiseError, match="cannot be written"):
            llm.export_cache(LONG, "/dev/null/cache")
        assert llm.import_cache(data) == LONG


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "another model: they differ in their weights"),
        ({"config_overrides": {"rope_parameters": {"rope_theta": 10001.0, "rope_type": "default"}}}, "rotary"),
        ({"attention": {"window": 5}}, "attention option"),
        ({"kv_dtype": "int8"}, "made with kv_dtype='float32', and this model has 'int8'"),
        ({"max_context": 100}, "The cache's prompt has 150 tokens"),
    ],
)
def test_a_cache_is_refused_by_a_model_that_would_compute_another(llm, llama_folder, options, message):
    with sw.LLM(llama_folder, tp=1, **options) as other, pytest.raises(ValueError, match=message):
        other.import_cache(llm.export_cache(LONG))


@pytest.mark.parametrize("setting", ["use_qk_norm", "attn_temperature_tuning"])
def test_a_setting_without_weights_makes_another_model_either_way(tmp_path, setting):
    folder = saved(tiny("llama4_text"), tmp_path)
    with sw.LLM(folder, tp=1) as on, sw.LLM(folder, tp=1, config_overrides={setting: False}) as off:
        for exporter, importer in ((on, off), (off, on)):
            with pytest.raises(ValueError, match="differ in their quer"):
                importer.import_cache(exporter.export_cache(PROMPT))


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.self_attn.v_proj.weight"])
def test_a_change_to_one_weight_makes_another_model(llm, tmp_path, name):
    model = tiny()
    model.get_parameter(name).data[7, 3] += 1e-4
    with sw.LLM(saved(model, tmp_path), tp=1) as other, pytest.raises(ValueError, match="differ in their weights"):
        other.import_cache(llm.export_cache(PROMPT))


def test_quantized_weights_are_compared_whole_and_as_loaded(llama_folder, tmp_path):
    with sw.LLM(llama_folder, tp=1, quantize="int4") as first:
        data = first.export_cache(PROMPT)
        first.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=2) as same:
        assert same.import_cache(data) == PROMPT
    change_one_row(other := shutil.copytree(llama_folder, tmp_path / "other"), "model.layers.0.mlp.up_proj.weight")
    with sw.LLM(other, tp=1, quantize="int4") as tuned, pytest.raises(ValueError, match="differ in their weights"):
        tuned.import_cache(data)


def test_all_weights_are_read_back_once_for_as_long_as_their_files_stay(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.checkpoint.digests._SETTLED_NS", -1)
    with sw.LLM(folder := shutil.copytree(llama_folder, tmp_path / "model"), tp=1) as first:
        data = first.export_cache(PROMPT)
    with sw.LLM(folder, tp=2) as again, monkeypatch.context() as patch:
        patch.delattr(cache_files, "whole_checksum_of")
        assert again.import_cache(data) == PROMPT
    change_one_row(folder)
    with sw.LLM(folder, tp=1) as tuned, pytest.raises(ValueError, match="differ in their weights"):
        tuned.import_cache(data)


def test_a_checksum_from_before_an_upgrade_is_not_reused(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.checkpoint.digests._SETTLED_NS", -1)
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    with monkeypatch.context() as earlier:
        earlier.setattr("shardwise.native.sources_digest", lambda: "earlier")
        earlier.setattr(cache_files, "whole_checksum_of", lambda tensor: 0)  # as if it rounded in another way
        with sw.LLM(folder, tp=1, quantize="int4") as first:
            data = first.export_cache(PROMPT)
    with sw.LLM(folder, tp=1, quantize="int4") as upgraded, pytest.raises(ValueError, match="differ in their weights"):
        upgraded.import_cache(data)


def test_a_damaged_cache_is_refused_and_leaves_nothing_behind(llm, three, llama):
    prompt = LONG[::-1]
    data = llm.export_cache(prompt)
    flipped = bytearray(data)
    flipped[-7] ^= 1
    for damaged in (data[: len(data) // 2].ljust(len(data), b"\0"), flipped):
        with pytest.raises(ValueError, match=r"is damaged: \w+\.\d fails its checksum"):
            three.import_cache(damaged)
    assert three.generate(prompt, max_tokens=8)[0].token_ids == greedy(llama, prompt, 8)


def test_a_slow_disk_is_no_fault_of_the_ranks_and_they_sleep_through_it(llama_folder, llama, monkeypatch):
    with sw.LLM(llama_folder, tp=1, kv_cache_tokens=160, timeout=0.3) as llm, ThreadPoolExecutor() as threads:
        waiting, ticks, write_to = [], [], cache_files.write_to

        def slowly(*arguments):
            waiting.append(threads.submit(llm.generate, PROMPT, max_tokens=3))
            ticks.append(cpu_ticks(llm.ranks[0].pid))
            time.sleep(0.9)
            ticks.append(cpu_ticks(llm.ranks[0].pid))
            assert not waiting[0].done()
            write_to(*arguments)

        monkeypatch.setattr(cache_files, "write_to", slowly)
        llm.export_cache(LONG)
        assert waiting[0].result()[0].token_ids == greedy(llama, PROMPT, 3)
        assert ticks[1] - ticks[0] < 10


def test_what_is_no_cache(llm, llama_folder, tmp_path):
    data, weights = llm.export_cache(PROMPT), llama_folder / "model.safetensors"
    for source, message in [
        (data[:-1], "cut short"),
        (b"", "cut short"),
        (b"Not a cache at all", "not a safetensors file"),
        (weights, "export_cache did not write it"),
        (tmp_path / "absent", "No such file"),
        (save(load(data), metadata_of(data) | {"shardwise_cache": "3"}), "format version 3"),
        (with_tokens(data, PROMPT[1:]), "not those that its header calls for"),
        (with_tokens(data, [101] * len(PROMPT)), "101"),
        (save(load(data), metadata_of(data) | {"model": '{"weights": 1}'}), "does not say which model"),
        (PROMPT, "not list"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.import_cache(source)
    with pytest.raises(ValueError, match="is no cache, so it is left alone"):
        llm.export_cache(PROMPT, weights)
    (tmp_path / "former").write_bytes(with_tokens(data, PROMPT)[:-10])
    llm.export_cache(LONG, tmp_path / "former")
    assert llm.import_cache(tmp_path / "former") == LONG
    with pytest.raises(ValueError, match="not of embeddings"):
        llm.export_cache(torch.zeros(3, 64))


def test_a_file_of_the_first_version_opens(tmp_path):
    model = tiny()
    for index, parameter in enumerate(model.parameters()):  # integers, since no generator promises its values for good
        parameter.data = ((torch.arange(parameter.numel()) ** 2 + index) % 61 - 30).view_as(parameter) / 128
    with sw.LLM(saved(model, tmp_path), tp=2) as llm:
        assert llm.import_cache(FIRST_VERSION) == PROMPT[:5]
        assert_close(load_file(FIRST_VERSION)["keys.1"], load(llm.export_cache(PROMPT[:5]))["keys.1"])


def test_a_file_from_when_int4_had_other_values_gives_the_present_answers(llm, llama_folder, caplog):
    data = llm.export_cache(LONG)  # which stands for those other values
    older = save(load(data), {key: each for key, each in metadata_of(data).items() if key != "weight_formats"})
    with sw.LLM(llama_folder, tp=1, quantize="int4") as rounded:
        with pytest.raises(ValueError, match="differ in their weights"):
            rounded.import_cache(data)
        assert rounded.import_cache(older) == LONG
        assert "its prompt runs" in caplog.text
        [reply] = rounded.generate(LONG, max_tokens=8)
        assert rounded.logits(LONG + reply.token_ids)[-9:-1].argmax(-1).tolist() == reply.token_ids


def test_a_first_version_file_with_settings_for_experts_that_no_layer_has(tmp_path):
    model = tiny("qwen3_moe", mlp_only_layers=[0, 1])
    with sw.LLM(saved(model, tmp_path), tp=1) as llm:
        data = llm.export_cache(PROMPT)
        identity = json.loads(metadata_of(data)["model"]) | {"experts": [2, False]}
        assert llm.import_cache(save(load(data), metadata_of(data) | {"model": json.dumps(identity)})) == PROMPT
