"""A causal depthwise convolution, as a part of a mixer. Ranks may hold any of its channels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwise.backends.interface import Activation, Convolution, State
from shardwise.errors import check_integer
from shardwise.models.splitter import Splitter
from shardwise.models.weight_loader import WeightLoader
from shardwise.models.weight_specs import StateShape
from shardwise.sharding.ranges import Ranges


@dataclass(frozen=True)
class ConvolutionSpec:
    weight: str  # [channels, 1, taps], as torch's Conv1d has it
    bias: str | None
    channels: int
    taps: int
    activation: Activation | None = None

    def check(self) -> None:
        check_integer("The config's convolution kernel size", self.taps, 1)

    def split(self, splitter: Splitter, channels: tuple[Ranges, ...]) -> None:
        splitter.split_vector(self.weight, (self.channels, 1, self.taps), channels)
        splitter.split_vector(self.bias, self.channels, channels)

    @property
    def state_shape(self) -> StateShape:
        """The last tokens' inputs, oldest first."""
        return StateShape((self.taps - 1, self.channels), axis=1)

    def load(self, loader: WeightLoader, state: State) -> Convolution:
        weight = np.ascontiguousarray(loader.vector(self.weight).reshape(-1, self.taps).T)
        return Convolution(weight, loader.vector(self.bias) if self.bias else None, self.activation, state)

    def identity(self) -> list[Any]:
        activation = self.activation or Activation("linear")
        return [self.channels, self.taps, activation.function, *activation.parameters]
