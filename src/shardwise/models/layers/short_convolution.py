"""LFM2's gated short convolution, split by channels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardwise.backends.interface import Convolution, Operations, Projection, Rows
from shardwise.models.layers.convolution import ConvolutionSpec
from shardwise.models.layers.interface import MixerSpec, Shard, Sizing
from shardwise.models.splitter import Splitter, indices_of
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import LinearSpec, StateShape, with_biases
from shardwise.sharding.ranges import Ranges, consecutive, scaled


@dataclass(frozen=True)
class ShortConvolution:
    input: Projection
    convolution: Convolution
    output: Projection

    def mix(self, ops: Operations, x: Rows) -> Rows:
        projected, channels = ops.linear(x, self.input), self.convolution.weight.shape[1]
        before, after, values = (ops.columns(projected, part) for part in consecutive([channels] * 3))
        return ops.multiply(ops.convolve(ops.multiply(values, before), self.convolution), after)


@dataclass(frozen=True)
class ShortConvolutionSpec(MixerSpec):
    input: LinearSpec  # the gate before the convolution, the gate after it, and then the values
    convolution: ConvolutionSpec
    output: LinearSpec

    def check(self) -> None:
        self.convolution.check()

    def split(self, splitter: Splitter) -> list[Shard]:
        width = self.convolution.channels
        channels = splitter.deal_inner(width)
        rows = tuple(tuple(scaled(run, 1, part * width) for part in range(3)) for run in channels)
        splitter.split_outputs(self.input, (3 * width, splitter.hidden), rows)
        self.convolution.split(splitter, indices_of(channels))
        splitter.split_inputs(self.output, (splitter.hidden, width), indices_of(channels))
        return [{"channels": run} for run in channels]

    def load(self, loader: WeightLoader, shard: Shard, layer: int) -> ShortConvolution:
        convolution = self.convolution.load(loader, loader.states[layer]["convolution"].state)
        first, last = (Projection(loader.matrix(each)) for each in self.linears)
        return ShortConvolution(first, convolution, last)

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return self.input, self.output

    def with_biases(self, biases: Collection[str]) -> Self:
        return replace(self, input=with_biases(biases, self.input)[0], output=with_biases(biases, self.output)[0])

    def identity(self) -> dict[str, Any]:
        return {"convolution": self.convolution.identity()}

    @property
    def state_shapes(self) -> Mapping[str, StateShape]:
        return {"convolution": self.convolution.state_shape}

    def held_states(self, shard: Shard) -> Mapping[str, Ranges]:
        return {"convolution": (shard["channels"],)}

    @property
    def most_ranks(self) -> int:
        return self.convolution.channels

    @property
    def summary(self) -> str:
        return f"convolution over {self.convolution.taps} tokens"

    def columns(self, shard: Shard, sizing: Sizing) -> dict[str, int]:
        return {"Channels": len(shard["channels"])}

    def activations(self, shard: Shard, sizing: Sizing) -> int:
        return 6 * len(shard["channels"])
