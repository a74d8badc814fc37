"""Reading cache blocks from one backend, and writing them into another."""

import numpy as np
import pytest

from shardwise.backends.interface import Attention, Cached, Chunk, Rotary
from shardwise.backends.kv_cache import ITEMS
from shardwise.quantization.formats.fp8 import E4M3
from shardwise.tensors.dtypes import MODEL_DTYPES, convert
from support.cuda import BACKENDS, backend_named, runner_of

pytestmark = pytest.mark.gpu
NAMES, DIM = ("cpu", "reference", "cuda"), 18


class Holder:
    def __init__(self, name, dtype):
        self.backend = backend_named(name)
        self.cache = self.backend.cache(2, DIM, dtype)
        attention = Attention(self.cache, DIM, (0, 1, 2), (0.0, 0.0), Rotary((1.0,)), 0.3, None, None, None, None)

        def build(_, matrix):
            table = matrix(50, 6 * DIM, scale=1)

            def forward(ops):
                ops.share(x := ops.attend(ops.embed(table, 0), attention))
                return ops.keep_outputs(x)

            return forward

        self.run = runner_of(self.backend, build)


def values_of(cached, tokens):
    items = cached.items[:tokens]
    if cached.scales is None:
        return convert(items, "float32")
    return (E4M3[items] if items.dtype == np.uint8 else items) * cached.scales[:tokens, ..., None]


def awkward(array):
    """Read-only, and with negative strides."""
    return None if array is None else np.broadcast_to(np.asfortranarray(array[::-1])[::-1], array.shape)


@pytest.mark.parametrize("dtype", [*MODEL_DTYPES, "int8", "fp8"])
def test_a_sequence_goes_on_in_another_backend(dtype):
    holders = [Holder(name, dtype) for name in NAMES]
    holders[0].run([Chunk(list(range(19)), 0, [[7, 2]], 0)], False)
    cached = holders[0].cache.read([7, 2])
    alone = Holder("reference", dtype)
    expected = alone.run([Chunk(list(range(22)), 0, [[0, 1]], 0)], False)[1][0]
    assert (cached.items.dtype, cached.items.shape) == (ITEMS[dtype], (32, 2, 2, DIM))
    for position, holder in enumerate([*holders[1:], holders[0]], 19):
        holder.cache.write([29, 4], Cached(*map(awkward, cached)))
        [mixed] = holder.run([Chunk([position], position, [[29, 4]], 0)], False)[1]
        np.testing.assert_allclose(mixed[0], expected[position], atol=1e-4)
        cached = holder.cache.read([29, 4])
    theirs = alone.cache.read([0, 1])
    np.testing.assert_allclose(values_of(cached, 22), values_of(theirs, 22), atol=1e-5)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_nothing_can_be_moved_and_a_misfit_cannot(name, dtype):
    backend = backend_named(name)
    for kv_heads, blocks in [(0, [3, 1]), (0, []), (2, []), (2, [3])]:
        cache = backend.cache(kv_heads, DIM, dtype)
        cached = cache.read(blocks)
        assert cached.items.shape == (16 * len(blocks), 2, kv_heads, DIM)
        cache.write(blocks, cached)
    for misfit in (cached.items[:, :, :1], cached.items.astype(np.float16)):
        with pytest.raises(ValueError, match="takes items and scales"):
            cache.write(blocks, cached._replace(items=misfit))
    for block in (-1, 30):
        with pytest.raises(ValueError, match="outside the cache"):
            cache.read([block])
