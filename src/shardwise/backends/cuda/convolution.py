"""One layer's convolution: its weights on the device, and its launch."""

from typing import NamedTuple

from torch import Tensor

from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import convolution as kernels
from shardwise.backends.interface import Activation, Convolution

_CHANNELS, _PROMPT_TOKENS = 128, 8  # at a time


class _Filters(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    states: Tensor
    channels: int


class CausalConvolution:
    def __init__(self, gpu: CudaDevice, convolution: Convolution) -> None:
        self._gpu, (self._taps, channels) = gpu, convolution.weight.shape
        bias = None if convolution.bias is None else gpu.tensor(convolution.bias)
        self._filters = _Filters(gpu.tensor(convolution.weight), bias, convolution.state.values, channels)
        activation = convolution.activation or Activation("linear")
        self._activation = tuple(map(float, activation.parameters)) or None, activation.function

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out, history = x.new_empty(len(x), self._filters.channels), power_of_two(self._taps - 1)
        if not (slices := pieces_of(self._filters.channels, _CHANNELS)):
            return out
        rest = batch.segments, x.stride(0), *self._activation, self._taps, history
        if len(batch.prompts):
            tokens = max(_PROMPT_TOKENS, history)
            turns = min(pieces_of(len(x), tokens), pieces_of(8 * self._gpu.processors, slices))
            kernels.convolve[turns, slices, 2](
                x, out, self._filters, batch.prompts, *rest, tokens, _CHANNELS, num_warps=2
            )
        kernels.convolve[1, slices, len(batch.sequences) // 2](
            x, out, self._filters, batch.sequences, *rest, 1, _CHANNELS, num_warps=1
        )
        return out
