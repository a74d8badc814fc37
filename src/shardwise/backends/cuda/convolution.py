"""One layer's convolution: its weights on the device, and its launch."""

from torch import Tensor

from shardwise.backends.cuda.batch import Batch
from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import convolution as kernels
from shardwise.backends.interface import Activation, Convolution

_PREFILL_TILE, _DECODE_TILE = (64, 32), (1, 256)  # tokens and channels


class CausalConvolution:
    def __init__(self, gpu: CudaDevice, convolution: Convolution) -> None:
        self._weight, self._states = gpu.tensor(convolution.weight), convolution.state.values
        self._bias = None if convolution.bias is None else gpu.tensor(convolution.bias)
        activation = convolution.activation or Activation("linear")
        self._activation = tuple(map(float, activation.parameters)) or None, activation.function

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (taps, channels), tile = self._weight.shape, _PREFILL_TILE if len(batch.tiles) else _DECODE_TILE
        out = x.new_empty(len(x), channels)
        if channels:
            kernels.convolve[len(batch.sequences) // 2, pieces_of(channels, tile[1])](
                *(x, out, self._weight, self._bias, self._states, batch.sequences, batch.segments, x.stride(0)),
                *(channels, *self._activation, taps, power_of_two(taps - 1), *tile),
            )
        return out
