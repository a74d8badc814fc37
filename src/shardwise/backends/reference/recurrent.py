"""Recurrent state as torch tensors, running a step's segments, and the convolution."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.backends.interface import NO_STATE, Chunk, Convolution
from shardwise.backends.reference.activations import FUNCTIONS
from shardwise.backends.state_cache import StateCache
from shardwise.tensors.dtypes import Array


class TorchState(StateCache):
    def __init__(self, slots: int, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(slots, shape)
        self.values = torch.empty(slots, *shape, dtype=torch.float32, device=device)

    def read(self, slot: int) -> Array:
        return self.values[slot].to("cpu", copy=True).numpy()

    @torch.inference_mode()
    def write(self, slot: int, values: Array) -> None:
        self.values[slot] = torch.tensor(values)


def run_segments(chunks: Sequence[Chunk], state: TorchState, advance: Callable[[slice, Tensor], Tensor]) -> None:
    """`advance` takes a segment's rows and the state before them, which it must not change, and gives that after."""
    row = 0
    for chunk in chunks:
        if sum(segment.tokens for segment in chunk.segments) != len(chunk.tokens):
            raise ValueError("a chunk's segments do not cover its tokens")
        for tokens, source, target in chunk.segments:
            before = state.values.new_zeros(state.shape) if source == NO_STATE else state.values[source]
            state.values[target] = advance(slice(row, row + tokens), before)
            row += tokens


def convolve(chunks: Sequence[Chunk], x: Tensor, convolution: Convolution) -> Tensor:
    weight = torch.as_tensor(convolution.weight, device=x.device)
    taps, channels = weight.shape
    out = x.new_empty(len(x), channels)

    def advance(rows: slice, before: Tensor) -> Tensor:
        inputs, count = torch.cat([before, x[rows, :channels]]), rows.stop - rows.start
        out[rows] = sum(weight[tap] * inputs[tap : tap + count] for tap in range(taps))
        return inputs[count:]

    run_segments(chunks, convolution.state, advance)
    if convolution.bias is not None:
        out += torch.as_tensor(convolution.bias, device=x.device)
    activation = convolution.activation
    return FUNCTIONS[activation.function](out, *activation.parameters) if activation else out
