"""What the calls of a native program pass to each other."""

from dataclasses import dataclass

from shardwise.backends.interface import Capacity


@dataclass(frozen=True, eq=False)
class Value:
    """Activations that the program will compute."""

    width: int
    outputs_only: bool = False

    def rows(self, capacity: Capacity) -> int:
        return capacity.step_outputs if self.outputs_only else capacity.step_tokens
