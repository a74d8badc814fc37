"""The saved format, and replacing a folder, without ranks."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint import atomic_folder, writer
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.writer import save_folder
from shardwise.tensors.sources import whole
from support.models import edit_json
from support.quantized import KINDS, InMemory, random_matrix

pytestmark = pytest.mark.slow


def write_config(folder):
    settings = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}, "transformers_weights": "x"}
    (folder / "config.json").write_text(json.dumps(settings))


def save(folder, value=1.0, write_files=write_config):
    save_folder(folder, {"weight": InMemory(np.full((300, 100), value))}, {"weight": "float32"}, write_files)


def catalog_of(folder):
    source = ModelSource(str(folder))
    return read_catalog(source, source.read_config({}))


def value_in(folder):
    [value] = np.unique(catalog_of(folder)["weight"].read(whole((300, 100))))
    return value


def test_pieces_and_shards_make_standard_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_ITEMS", 50)
    monkeypatch.setattr(writer, "_SHARD_BYTES", 1500)
    expected = {
        "odd": torch.arange(3) > 0,
        "steps": torch.arange(130),
        "matrix": torch.randn(31, 7).bfloat16(),
        "stack": torch.randn(3, 9, 11).half(),
        "wide": torch.randn(2, 170),
        "empty": torch.zeros(0, 4),
    }
    sources = {name: InMemory(each.float().numpy()) for name, each in expected.items()}
    dtypes = {name: str(each.dtype).removeprefix("torch.") for name, each in expected.items()}
    save_folder(tmp_path, sources, dtypes, write_config)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 1
    found = {name: load_file(tmp_path / filename)[name] for name, filename in files.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text()) == {"model_type": "llama"}


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_matrices_keep_their_values_and_their_blocks(kind, tmp_path):
    generator = np.random.default_rng(0)
    matrices = {f"m{i}": random_matrix(generator, kind, *generator.integers(1, 150, 2).tolist()) for i in range(30)}
    save_folder(tmp_path, {name: tensor for name, (tensor, _) in matrices.items()}, {}, write_config)
    catalog = catalog_of(tmp_path)
    assert catalog.keys() == matrices.keys()
    for name, (tensor, values) in matrices.items():
        np.testing.assert_array_equal(catalog[name].read(whole(tensor.shape)), values)
        columns = (range(tensor.shape[1] // 3, tensor.shape[1]),)
        np.testing.assert_array_equal(catalog[name].arrange(columns).order, tensor.arrange(columns).order)
        assert catalog[name].quant_format == tensor.quant_format


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_former_save_is_replaced_through_a_link(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(atomic_folder, "_exchange", lambda *_: False)
    folder, link = tmp_path / "deep" / "model", tmp_path / "link"
    save(folder, 1, lambda new: (write_config(new), (new / "extra").mkdir(), (new / "extra" / "a").touch()))
    folder.chmod(0o700)
    link.symlink_to(folder)
    save(link, 2)
    assert (value_in(folder), link.is_symlink(), folder.stat().st_mode & 0o777) == (2, True, 0o700)
    assert list(folder.parent.iterdir()) == [folder]
    assert not (folder / "extra").exists()


def test_other_things_are_not_overwritten(tmp_path, monkeypatch):
    save(tmp_path / "former")
    for name in ("former/notes/today.txt", "theirs/config.json", "file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
        with pytest.raises(ValueError, match=name.split("/", 1)[-1]):
            save(tmp_path / name.split("/")[0])
        assert (tmp_path / name).read_text() == "mine"
    late = tmp_path / "late"
    late.mkdir()
    monkeypatch.chdir(late)
    with pytest.raises(ValueError, match="working directory"):
        save(".")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="added"):
        save(late, write_files=lambda new: (write_config(new), (late / "added").touch()))
    assert list(late.iterdir()) == [late / "added"]


def test_a_save_that_was_changed_since_is_not_overwritten(tmp_path):
    save(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match=r"model\.safetensors, which has changed"):
        save(tmp_path)


def test_a_load_that_a_save_overtakes_fails(tmp_path):
    save(tmp_path)
    source, weight = ModelSource(str(tmp_path)), catalog_of(tmp_path)["weight"]
    config = source.read_config({})
    save(tmp_path, 2.0)
    for read in (lambda: weight.read(whole(weight.shape)), lambda: read_catalog(source, config)):
        with pytest.raises(sw.ShardwiseError, match="changed while"):
            read()


def test_values_too_large_for_the_dtype(tmp_path):
    with pytest.raises(ValueError, match="weight has values that are too large for float16"):
        save_folder(tmp_path, {"weight": InMemory(np.full((2, 2), 1e5))}, {"weight": "float16"}, write_config)


def test_two_saves_to_one_folder(tmp_path):
    def save_meanwhile(new):
        write_config(new)
        with pytest.raises(sw.ShardwiseError, match="under way"):
            save(tmp_path / "model", 2)

    save(tmp_path / "model", 1, save_meanwhile)
    assert value_in(tmp_path / "model") == 1


def test_a_write_that_fails_leaves_the_former_folder(tmp_path):
    save(tmp_path / "model", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(sw.ShardwiseError, match="Make room"):
            save(tmp_path / "model", 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value_in(tmp_path / "model") == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


KILLED_SAVE = """
import os, sys
import numpy as np
from shardwise.checkpoint.writer import save_folder
from shardwise.tensors.seeded import RandomTensor

left = int(sys.argv[2])
def die_in_time(event, arguments):
    global left
    if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
tensors = {"weight": RandomTensor("weight", (300, 100), np.full(200, 2.0))}
sys.addaudithook(die_in_time)
write_config = lambda new: (new / "config.json").write_text('{"model_type": "llama"}')
save_folder(sys.argv[1], tensors, {"weight": "float32"}, write_config)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two folders in one step")
def test_a_kill_at_any_moment_leaves_one_whole_save(tmp_path):
    folder, values = tmp_path / "model", []
    for moment in range(100):
        save(folder, 1)
        assert list(tmp_path.iterdir()) == [folder]
        status = subprocess.run([sys.executable, "-c", KILLED_SAVE, folder, str(moment)]).returncode
        if status != -signal.SIGKILL:
            break
        values.append(value_in(folder))
    assert (status, set(values), sorted(values)) == (0, {1, 2}, values)


@pytest.mark.parametrize("was_made_again", [False, True])
def test_a_save_that_ended_between_two_renames_is_undone(was_made_again, tmp_path):
    save(tmp_path / "model", 1)
    os.renames(tmp_path / "model", tmp_path / ".model.saving" / "former")
    if was_made_again:
        (tmp_path / "model").mkdir()
    with pytest.raises(sw.ShardwiseError):
        save(tmp_path / "model", 2, lambda new: Path(new, "absent").read_text())
    assert value_in(tmp_path / "model") == 1


def test_a_newer_format_is_neither_read_nor_overwritten(tmp_path):
    save(tmp_path)
    edit_json(tmp_path / "shardwise.json", format_version=2, files=None)
    for use in (catalog_of, save):
        with pytest.raises(sw.ShardwiseError, match=r"format version 2.*Upgrade"):
            use(tmp_path)
