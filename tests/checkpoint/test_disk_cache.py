"""The disk cache keeps whole entries, within its size, for one user."""

import errno
import os
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import shardwise as sw
from shardwise.checkpoint import disk_cache
from shardwise.checkpoint.disk_cache import open_entry, write_entry
from support.fuzzing import capped, damaged, seeds

A, B, C, D = (letter * 64 for letter in "abcd")
MEGABYTE = [np.ones(10**6, np.uint8)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SHARDWISE_CACHE_GB", "0.0035")
    return tmp_path / "models"


def keep(key, arrays=MEGABYTE):
    if file := write_entry(key, arrays):
        file.close()
    return file is not None


def read(key):
    if (entry := open_entry(key)) is None:
        return None
    with entry.file:
        return entry.mapped()


def names(folder):
    return {path.name for path in folder.iterdir()} - {"lock"}


def test_arrays_come_back_aligned_and_private(folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_GB", "1")
    generator = np.random.default_rng(0)
    arrays = [generator.integers(256, size=size, dtype=np.uint8) for size in (5, 0, (8 << 20) - 64, 64, 9_000_001, 0)]
    assert keep(A, arrays)
    for got, given in zip(read(A), arrays, strict=True):
        assert np.array_equal(got, given)
        assert got.ctypes.data % 64 == 0 or not got.size
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / A)] == [0, 0]
    folder.chmod(0o777)
    assert read(A) is None
    assert not keep(B)


@pytest.mark.parametrize("size", [0, 4, 500_000, -1, -8])
def test_a_cut_entry_is_not_used(folder, size):
    keep(A)
    status = (folder / A).stat()
    os.truncate(folder / A, size % status.st_size)
    os.utime(folder / A, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(A) is None
    assert keep(A)
    assert read(A)[0].all()


def test_an_overwritten_or_renamed_entry_is_not_used(folder):
    keep(A)
    shutil.copy2(folder / A, folder / B)
    with (folder / A).open("r+b") as file:
        file.write(b"\0")
    assert (read(A), read(B)) == (None, None)


@seeds(20)
def test_a_damaged_entry_is_not_used_though_its_time_is_unchanged(folder, seed, monkeypatch):
    monkeypatch.setattr(disk_cache, "_WRITE_BYTES", 4096)
    generator = random.Random(seed)
    arrays = [np.frombuffer(generator.randbytes(size), np.uint8) for size in (100, 0, 8064 + seed, 4096)]
    keep(A, arrays)
    status, sound = (folder / A).stat(), (folder / A).read_bytes()
    for index in range(400):
        data, case = damaged(generator, sound, range(len(sound) - 140, len(sound)) if index % 2 else None)
        (folder / A).write_bytes(data)
        os.utime(folder / A, ns=(status.st_atime_ns, status.st_mtime_ns))
        with capped(case):
            found = read(A)  # the index may only be spelled otherwise
            assert found is None or list(map(bytes, found)) == list(map(bytes, arrays))
    assert keep(A, arrays)
    assert list(map(bytes, read(A))) == list(map(bytes, arrays))


def test_the_least_recently_used_goes_unless_it_is_mapped(folder):
    for key in (A, B, C):
        keep(key)
    read(A)
    keep(D)
    assert names(folder) == {A, C, D}
    mapped = [read(key) for key in (C, A, D)]
    assert not keep(B)
    del mapped[2]
    assert keep(B)
    assert names(folder) == {A, B, C}
    shutil.rmtree(folder)
    assert mapped[0][0].all()


def test_what_cannot_fit_evicts_nothing(folder, monkeypatch):
    keep(A)
    assert not keep(B, MEGABYTE * 4)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * 10**6))
    assert not keep(B, MEGABYTE * 2)
    assert names(folder) == {A}


def test_the_users_own_models_in_the_folder_are_neither_deleted_nor_counted(folder):
    long_name = "Mixtral-8x7B-Instruct-v0.1-abliterated-long-context-imatrix-Q4_K_M"
    own = {f"{long_name}.gguf", f"{long_name}.gguf.part", f"sha256-{A}"}
    (folder / long_name).mkdir(parents=True)
    folder.chmod(0o755)
    for name in own:
        (folder / name).write_bytes(bytes(10**6))
    assert all(map(keep, (A, B, C, D)))
    assert names(folder) == {*own, long_name, B, C, D}


def test_a_half_written_entry_is_never_seen(folder):
    seen = []
    write_entry(A, MEGABYTE, lambda: seen.append((read(A), keep(A), keep(B)))).close()
    assert seen == [(None, False, True)]
    (folder / A).rename(folder / f"{A}.part")  # as a killed writer leaves it
    assert read(A) is None
    assert keep(A)
    assert names(folder) == {A, B}


def test_a_full_or_unusable_disk_only_loses_the_entry(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert not keep(A)
    assert names(folder) == set()
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(folder / "lock"))  # which is no folder
    assert (keep(A), read(A)) == (False, None)


@pytest.mark.parametrize("size", ["much", "-1", "nan"])
def test_a_wrong_size_is_refused(size, llama_folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_GB", size)
    with pytest.raises(ValueError, match="SHARDWISE_CACHE_GB must be"):
        sw.LLM(llama_folder)
