"""One layer's convolution: its weights on the device, and its launch."""

from typing import NamedTuple

from torch import Tensor

from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of
from shardwise.backends.cuda.kernels import convolution as kernels
from shardwise.backends.cuda.kernels.activations import arguments_of
from shardwise.backends.interface import Convolution

_WARP_CHANNELS = 128
_PROMPT_TOKENS, _PROMPT_WARPS = 16, 2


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
        self._activation = arguments_of(convolution.activation)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out, channels = x.new_empty(len(x), self._filters.channels), self._filters.channels
        if not channels:
            return out
        rest = batch.segments, x.stride(0), *self._activation, self._taps
        if len(batch.prompts):
            tokens, width = max(_PROMPT_TOKENS, self._taps - 1), _PROMPT_WARPS * _WARP_CHANNELS
            slices = pieces_of(channels, width)
            turns = min(pieces_of(len(x), tokens), pieces_of(16 * self._gpu.processors, slices))
            kernels.convolve[turns, slices, 2](
                x, out, self._filters, batch.prompts, *rest, tokens, width, num_warps=_PROMPT_WARPS
            )
        kernels.convolve[1, pieces_of(channels, _WARP_CHANNELS), len(batch.sequences) // 2](
            x, out, self._filters, batch.sequences, *rest, 1, _WARP_CHANNELS, num_warps=1
        )
        return out
