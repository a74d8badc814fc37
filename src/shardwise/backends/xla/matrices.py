"""Matrices, padded with zeros to one shape on every device, and their products."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from shardwise.backends.interface import place_pieces
from shardwise.backends.xla.devices import STATIC, Devices
from shardwise.errors import ShardwiseError
from shardwise.quantization.codes import BLOCK, QuantFormat, blocks_in, scaled_levels, unpack_codes
from shardwise.tensors.dtypes import STORAGE, Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Shapes are those on one device. A layer's experts are one Matrix, with a first axis for them."""

    planes: list[jax.Array]  # [outputs, inputs], or else those of Blocks by row, with coded scales as bytes
    bias: jax.Array | None
    order: jax.Array | None  # as in Arrangement
    input_scales: jax.Array | None  # as in Blocks
    inputs: int = field(metadata=STATIC)
    dtype: str = field(metadata=STATIC)
    quant_format: QuantFormat | None = field(metadata=STATIC)

    def times(self, x: jax.Array) -> jax.Array:
        """float32 [tokens, outputs]."""
        weight = self.widened(self.planes).astype(self.dtype)
        if self.order is None:
            x = jnp.pad(x, ((0, 0), (0, weight.shape[1] - x.shape[1])))
        else:
            x = jnp.where(self.order >= 0, jnp.take(x, self.order, 1, mode="clip"), 0)
        x = x.astype(self.dtype)
        # For one token, XLA on a CPU would fuse widening into a product that is ten times slower than these.
        if len(x) == 1 and self.quant_format:
            product = (x.astype(jnp.float32) * weight.astype(jnp.float32)).sum(-1)[None]
        else:
            rows = jnp.pad(x, ((0, 1), (0, 0))) if len(x) == 1 and self.dtype == "bfloat16" else x
            product = jnp.einsum("ti,oi->to", rows, weight, preferred_element_type=jnp.float32)[: len(x)]
        return product if self.bias is None else product + self.bias

    def rows(self, indices: jax.Array) -> jax.Array:
        """float32 [indices, inputs]. An index outside the matrix gives some row."""
        found = self.widened([jnp.take(plane, indices, 0, mode="clip") for plane in self.planes]).astype(jnp.float32)
        if self.order is None:
            return found[:, : self.inputs]
        places = jnp.argsort(jnp.where(self.order < 0, self.inputs, self.order))[: self.inputs]
        return jnp.take(found, places, 1, mode="clip")

    def widened(self, planes: Sequence[jax.Array]) -> jax.Array:
        if self.quant_format is None:
            return planes[0]
        codes, scales, *zeros = planes
        codes, traits = unpack_codes(codes, self.quant_format.kind, jnp.concatenate), self.quant_format.traits
        if self.quant_format.kind == "fp8":
            levels = jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        elif traits.values is not None:
            levels = jnp.take(traits.values, codes, mode="clip")
        else:
            levels = codes.astype(jnp.float32) - (zeros[0][..., None] if zeros else traits.zero_point)
        if traits.scale_codes and traits.scale_codes.decode:
            decoded = traits.scale_codes.decode(scales.view(jnp.float16).astype(jnp.float32), scales.view(jnp.int8))
        else:
            decoded = scales[..., None].astype(jnp.float32), None
        weights: jax.Array = scaled_levels(levels, *decoded)
        return weights if self.input_scales is None else weights * self.input_scales.ravel()


@dataclass(eq=False)
class MatrixShard:
    """A rank's own."""

    outputs: int
    inputs: int
    dtype: str
    pieces: Iterable[Sequence[Array | None]]  # runs of rows, by plane; they are read when they are asked for
    bias: Array | None
    quant_format: QuantFormat | None = None
    blocks: int = 0
    order: Array | None = None
    held: Matrix | None = field(default=None, init=False)
    expert: tuple[int, ...] = field(default=(), init=False)  # its place in `held`


def hold(devices: Devices, by_rank: Sequence[MatrixShard]) -> Matrix:
    """A tied table is held once."""
    return by_rank[0].held or _hold(devices, [[shard] for shard in by_rank], ())


def hold_experts(devices: Devices, by_rank: Sequence[Sequence[MatrixShard]]) -> Matrix:
    if len({shard.quant_format for shard in by_rank[0]}) > 1:
        raise ShardwiseError("A layer's experts are quantized in different ways, which XLA devices cannot run.")
    return _hold(devices, by_rank, (len(by_rank[0]),))


def _hold(devices: Devices, by_rank: Sequence[Sequence[MatrixShard]], experts: tuple[int, ...]) -> Matrix:
    shards = [shard for own in by_rank for shard in own]
    outputs, inputs, blocks = (
        max(getattr(shard, size) for shard in shards) for size in ("outputs", "inputs", "blocks")
    )
    dtype, quant_format = shards[0].dtype, shards[0].quant_format
    layouts = [((outputs, inputs), dtype)]
    if quant_format:
        blocks = max(blocks, blocks_in(inputs))
        layouts = [
            ((outputs, blocks, quant_format.code_bytes), "uint8"),
            ((outputs, blocks), quant_format.scale_storage),
        ]
        layouts += [((outputs, blocks), "uint8")] * quant_format.has_zeros
    has_input_scales = bool(quant_format and quant_format.has_input_scales)

    def placed(rank: int) -> list[jax.Array]:
        """The host has only one rank's shard at a time."""
        planes = [np.zeros((*experts, *shape), STORAGE.get(kind, kind)) for shape, kind in layouts]
        input_scales = np.zeros((*experts, blocks * has_input_scales, BLOCK), np.float32)
        for place, shard in zip(np.ndindex(experts), by_rank[rank], strict=True):
            targets = [plane[place] for plane in planes] + [None] * (4 - len(planes))
            for target, values in place_pieces([*targets, input_scales[place]], shard.pieces):
                target[: len(values), : values.shape[1]] = values
            shard.pieces, shard.expert = (), place
        held = [plane.view(jnp.dtype(kind)) for plane, (_, kind) in zip(planes, layouts, strict=True)]
        if quant_format and quant_format.traits.scale_codes:  # JAX has no 64-bit integers
            held[1] = held[1][..., None].view(np.uint8)
        return [devices.put(each, rank) for each in held + [input_scales] * has_input_scales]

    def vectors(of_shard: Any, size: int, filler: Any) -> jax.Array:
        rows = [
            [np.pad(own := of_shard(shard), (0, size - len(own)), constant_values=filler) for shard in each]
            for each in by_rank
        ]
        return devices.joined(np.reshape(each, (*experts, size)) for each in rows)

    planes = [devices.joined(each) for each in zip(*map(placed, range(len(by_rank))), strict=True)]
    input_scales = planes.pop() if has_input_scales else None
    bias = vectors(_bias, outputs, 0) if any(shard.bias is not None for shard in shards) else None
    # The padding of a narrow shard's inputs need not be zeros, and nor need the unused end of its last block.
    has_spare_codes = quant_format and any(shard.inputs < inputs and shard.inputs % BLOCK for shard in shards)
    needs_order = has_spare_codes or any(shard.order is not None for shard in shards)
    order = vectors(_order, blocks * BLOCK, -1) if needs_order else None
    held = Matrix(planes, bias, order, input_scales, inputs, dtype, quant_format)
    for shard in shards:
        shard.held = held
    return held


def _bias(shard: MatrixShard) -> Array:
    return np.zeros(0, np.float32) if shard.bias is None else shard.bias


def _order(shard: MatrixShard) -> Array:
    return np.arange(shard.inputs, dtype=np.int32) if shard.order is None else shard.order
