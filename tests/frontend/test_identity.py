"""Digests of a model's files, and loading only the same model again."""

import hashlib
import os
import shutil
from types import SimpleNamespace

import pytest
from peft import LoraConfig, get_peft_model

from shardwise.checkpoint import digests
from shardwise.checkpoint.digests import FileState
from shardwise.frontend.model_identity import ModelChanged, SameModelLoader, Snapshot, changed_parts
from support.editing import change_one_row
from support.gguf_files import converted, write
from support.models import saved, tiny
from support.processes import eventually


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that have been read whole."""
    names, real = [], FileState._hash
    monkeypatch.setattr(FileState, "_hash", lambda file: (real(file), names.append(file.path.name))[0])
    return names


@pytest.fixture
def folder(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "model")


def test_a_file_is_hashed_once_until_it_is_written(folder, hashed, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", -1)
    path = folder / "model.safetensors"
    for count in (1, 2):
        expected = hashlib.sha256(path.read_bytes()).hexdigest()
        assert [FileState.of(path).digest() for _ in range(2)] == [expected] * 2
        assert len(hashed) == count
        change_one_row(folder)


def test_the_digest_of_a_file_that_was_just_written_is_not_kept(folder, hashed, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 10**12)
    assert FileState.of(folder / "config.json").digest() == FileState.of(folder / "config.json").digest()
    assert len(hashed) == 2


def test_the_hubs_hash_is_used_unless_its_blob_was_overwritten(tmp_path, hashed):
    (tmp_path / "blobs").mkdir()
    (blob := tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()).write_bytes(b"weights")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    assert (FileState.of(link).digest(), hashed) == (blob.name, [])
    assert eventually(lambda: link.write_bytes(b"changed") and link.stat().st_mtime_ns > link.lstat().st_mtime_ns)
    os.utime(blob, (0, 0))  # as after cp -p
    assert FileState.of(link).digest() == hashlib.sha256(b"changed").hexdigest()


def test_an_identity_covers_every_shard_and_the_adapter_and_nothing_else(tmp_path):
    folder = saved(tiny(), tmp_path / "model", max_shard_size="100KB")
    get_peft_model(tiny(), LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter"}
    first = Snapshot(folder, options).identity()
    assert len(first["weights"]) == len(list(folder.glob("*.safetensors"))) > 1
    (folder / "optimizer.bin").write_text("Not a weight")
    assert Snapshot(folder.rename(tmp_path / "moved"), options).identity() == first
    get_peft_model(tiny(), LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    assert changed_parts(first, Snapshot(tmp_path / "moved", options).identity()) == "adapter"
    (tmp_path / "adapter/generation_config.json").write_text('{"repetition_penalty": 2}')
    assert changed_parts(first, Snapshot(tmp_path / "moved", options).identity()) == "adapter and config"


def test_a_gguf_file_is_its_own_identity(tmp_path):
    path = write(tmp_path / "model.gguf", *converted(tiny())[:2])
    assert Snapshot(path, {}).identity()["weights"] == [hashlib.sha256(path.read_bytes()).hexdigest()]


def test_a_restart_loads_only_the_same_model(folder, llama_folder):
    load = SameModelLoader(lambda _: SimpleNamespace(close=lambda: None), str(folder), {})
    load()
    assert eventually(lambda: load._first.done() and load._first.result()._identity)
    change_one_row(folder)
    with pytest.raises(ModelChanged, match="The weights of"):
        load()
    shutil.copy(llama_folder / "model.safetensors", folder)
    assert load()


def test_a_change_during_the_first_load_is_noticed(folder):
    load = SameModelLoader(lambda _: change_one_row(folder), str(folder), {})
    load()
    with pytest.raises(ModelChanged):
        load()
