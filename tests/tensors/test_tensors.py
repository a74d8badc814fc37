import os
import random

import numpy as np
import pytest
import torch

from shardwise.checkpoint import torch_file
from shardwise.tensors.dtypes import convert
from shardwise.tensors.sources import dense_strides
from shardwise.tensors.stored import StoredTensor


def test_any_selection_of_any_view_reads_what_indexing_gives(tmp_path):
    generator, base = random.Random(0), torch.arange(6 * 7 * 8.0).view(6, 7, 8)
    views = [base, base[2], base.permute(2, 0, 1), base[:, 1::2, 3:], base[0, 0].expand(3, 8), base[1:2, :, :1]]
    torch.save(dict(zip("abcdef", views, strict=True)), tmp_path / "views.bin")
    for view, stored in zip(views, torch_file.list_tensors(tmp_path / "views.bin").values(), strict=True):
        for _ in range(50):
            expected, selection = view.numpy(), []
            for axis, size in enumerate(view.shape):
                cuts = [sorted(generator.choices(range(size + 1), k=2)) for _ in range(generator.randrange(3))]
                selection.append((range(size),) if generator.random() < 0.4 else tuple(range(*cut) for cut in cuts))
                expected = expected.take([index for run in selection[-1] for index in run], axis)
            np.testing.assert_array_equal(stored.read(selection), expected)


def test_a_slice_reads_no_other_bytes(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(bytes(4 * 100 * 100))
    read, counts = os.preadv, []
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(read(*arguments)) or counts[-1])
    StoredTensor(tmp_path / "data", 0, "float32", (100, 100), (100, 1)).read([(range(100),), (range(10, 35),)])
    assert sum(counts) == 4 * 100 * 25


def test_reads_that_the_system_cuts_short_are_completed(tmp_path, monkeypatch):
    values, read = np.arange(60, dtype=np.float32).reshape(6, 10), os.preadv
    values.tofile(tmp_path / "data")
    monkeypatch.setattr(os, "preadv", lambda file, buffers, place: read(file, [buffers[0][:7]], place))
    stored = StoredTensor(tmp_path / "data", 0, "float32", (6, 10), (10, 1))
    np.testing.assert_array_equal(stored.read([(range(1, 5),), (range(3), range(5, 9))]), values[1:5, np.r_[:3, 5:9]])


def test_rounding_to_bfloat16_is_torchs():
    values = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    values[:1000] = values[:1000] & 0xFFFF0000 | 0x8000  # ties
    expected = torch.from_numpy(values.view(np.float32)).bfloat16().float().numpy()
    np.testing.assert_array_equal(convert(convert(values.view(np.float32), "bfloat16"), "float32"), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [range(70, 140), range(0, 140, 2), range(1, 140, 2)])
def test_a_part_of_a_stack(rows, transposed, tmp_path):
    stack = np.arange(2 * 140 * 150, dtype=np.float32).reshape(2, 140, 150)
    stored = np.ascontiguousarray(stack.swapaxes(1, 2)) if transposed else stack
    stored.tofile(path := tmp_path / "stack")
    part = StoredTensor(path, 0, "float32", stored.shape, dense_strides(stored.shape)).part(1, rows, transposed)
    values = part.read([(range(60, 70), range(0), range(3, 5)), (range(1, 150),)])
    np.testing.assert_array_equal(values, stack[1, rows][[*range(60, 70), 3, 4], 1:])
