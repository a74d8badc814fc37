"""A damaged GGUF file is refused quickly and by name, unless it has become another well-formed file."""

import os
import random
import struct
from functools import cache

import gguf
import numpy as np
import pytest

import shardwise as sw
from shardwise.checkpoint.gguf.file import read_gguf
from shardwise.checkpoint.gguf.tensors import Encoded
from shardwise.config import Options
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.sharding.ranges import runs_of
from shardwise.tensors.sources import whole
from support import tokenizers
from support.fuzzing import assert_is_no_runaway, capped, damaged, seeds
from support.gguf_cases import CASES, mixed, tiny_case
from support.gguf_files import converted, tokenizer_keys, write
from support.quantized import random_gguf_blocks

SAMPLING = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 2}
HUGE = 4 << 30
ABSURD = [0, -1, 4096, 1 << 22, 0.5, float("nan"), "a", [1, 2], ["a"], True]


def listed(path):
    return read_gguf(path.name, lambda names: [path])


def contents(case):
    metadata, tensors, _ = converted(tiny_case(case), mixed)
    return metadata | SAMPLING | tokenizer_keys(tokenizers.byte_fallback(), model="llama"), tensors


def header_places(path):
    """Where its numbers start, and those of lists only in part."""
    reader, places = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(each.field for each in reader.tensors)]:
        starts = np.cumsum([field.offset, *(part.nbytes for part in field.parts[:6])])[:-1]
        places += [*starts.tolist(), *(starts[-2:] + 1).tolist()]
    return places + list(range(24)) * 2


def is_refused(open_it, path):
    try:
        open_it(path)
    except sw.ShardwiseError as error:
        assert_is_no_runaway(error)
        assert open_it is opened or str(path) in str(error)  # a wrong setting is named instead
        return True
    return False


def test_the_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    metadata, tensors = contents("llama")
    writer = gguf.GGUFWriter(path := tmp_path / "types.gguf", "llama")
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "é", "F": -0.3, "I": -100, "U": 200, "B": True}[kind.name[0]]
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    for each in (path, write(tmp_path / "model.gguf", metadata, tensors)):
        ours, theirs = listed(each), gguf.GGUFReader(each)
        assert ours.metadata == {k: v.contents() for k, v in theirs.fields.items() if not k.startswith("GGUF.")}
        assert [(name, entry.offset, entry.type, entry.shape) for name, entry in ours.entries.items()] == [
            (t.name, t.data_offset, t.tensor_type.name, tuple(t.shape[::-1])) for t in theirs.tensors
        ]
    with pytest.raises(sw.ShardwiseError, match="big-endian"):
        listed(write(tmp_path / "big.gguf", metadata, {}, endianess=gguf.GGUFEndian.BIG))


@seeds(20)
def test_a_damaged_header_of_a_large_file_moves_no_tensor(seed, tmp_path):
    """Zeros follow the header, as after an interrupted download, so every damaged length finds bytes to read."""
    generator, small = random.Random(seed), np.ones((2, 32), np.float32)
    metadata = {"general.architecture": "llama", "words": ["a", "bc"], "numbers": [1.0, 2.0], "count": 3}
    path = write(tmp_path / "model.gguf", metadata, {"first": small, "second": small, "last": small})
    places, start = header_places(path), listed(path).entries["first"].offset
    before, _, after = path.read_bytes()[:start].rpartition(struct.pack("<QQ", 32, 2))
    sound, size = before + struct.pack("<QQ", 32, HUGE // 128) + after, start + 2 * small.nbytes + HUGE
    wanted = [(start + index * small.nbytes, "F32") for index in range(3)]
    for data, case in [(sound, "none"), *(damaged(generator, sound, places) for _ in range(250))]:
        path.write_bytes(data)
        os.truncate(path, size + len(data) - len(sound))
        with capped(case):
            if not is_refused(listed, path) or data == sound:
                entries = listed(path).entries.values()
                assert [(each.offset, each.type) for each in entries] == wanted


@cache
def surroundings():
    options, host = Options(tp=2), Host()
    return options, host, AvailableDevices.find(options, host)


def opened(path):
    """All that the caller does before ranks read the weights."""
    config = ModelConfig(path, *surroundings())
    config.source.read_json("generation_config.json")
    weights = config.fetch_weights() if config.is_optimized else None
    return weights and config.lay_out(weights), config.source.read_tokenizer()


@pytest.mark.sweep("^llama$")
@pytest.mark.parametrize("case", CASES)
def test_a_damaged_model_is_refused_or_opens(case, tmp_path):
    generator, path = random.Random(case), write(tmp_path / "model.gguf", *contents(case))
    sound, places, refused = path.read_bytes(), header_places(path), 0
    assert not is_refused(opened, path)
    for _ in range(100):
        data, change = damaged(generator, sound, places)
        path.write_bytes(data)
        with capped(change):
            refused += is_refused(opened, path)
    assert refused > 50


@pytest.mark.sweep("^mixtral$")
@pytest.mark.parametrize("case", CASES)
def test_an_absurd_setting_is_refused_or_opens(case, tmp_path):
    generator, (metadata, tensors) = random.Random(case), contents(case)
    for key in sorted(metadata.keys() - {"general.architecture"}):
        for value in [1 << 30, *generator.sample(ABSURD, 2)]:
            path = write(tmp_path / "model.gguf", metadata | {key: value}, tensors)
            with capped(f"{key} = {value}"):
                assert is_refused(opened, path) or not (value == 1 << 30 and key.endswith("_count"))


@seeds(20)
def test_any_slice_has_the_values_of_the_whole(seed, tmp_path):
    generator = np.random.default_rng(seed)
    for kind in sorted(KEPT_TYPES.keys() - {"MXFP4"} | {"IQ3_S"}):
        shape = int(generator.integers(1, 9)), 256 * int(generator.integers(1, 4))
        blocks = random_gguf_blocks(generator, kind, shape).reshape(shape[0], -1)
        stored = {"m": (blocks, gguf.GGMLQuantizationType[kind])}
        path = write(tmp_path / "model.gguf", {"general.architecture": "llama"}, stored)
        tensor = Encoded.of("m", listed(path).entries["m"]).listed()
        values, exact = tensor.read(whole(shape)), gguf.dequantize(*stored["m"])
        np.testing.assert_allclose(values, exact, rtol=0, atol=0 if kind in KEPT_TYPES else np.abs(exact).max() / 200)
        for _ in range(10):
            chosen = [np.flatnonzero(np.cumsum(generator.random(size) < min(0.5, 3 / size)) % 2) for size in shape]
            with capped(f"{kind} {chosen}"):
                part = tensor.read([runs_of(each.tolist()) for each in chosen])
                np.testing.assert_array_equal(part, values[np.ix_(*chosen)])


def test_a_file_that_changes_after_its_header_was_read_is_not_sliced(tmp_path):
    metadata, values = {"general.architecture": "llama"}, np.ones((2, 32), np.float32)
    entry = listed(write(tmp_path / "model.gguf", metadata, {"m": values})).entries["m"]
    write(tmp_path / "model.gguf", metadata, {"other": values * 2, "m": values})
    with pytest.raises(sw.ShardwiseError, match="changed while"):
        Encoded.of("m", entry).listed().read(whole(entry.shape))
