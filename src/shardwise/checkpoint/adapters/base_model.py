"""A model, as an adapter sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardwise.tensors.sources import TensorSource

Kind = Literal["linear", "transposed", "table"]  # only the first is stored [outputs, inputs]


class ExpertPart(NamedTuple):
    """A matrix that transformers holds as `stack[expert, rows]`, or if transposed, as `stack[expert, :, rows].T`."""

    name: str
    expert: int
    rows: range
    transposed: bool


@dataclass(frozen=True)
class Adaptable:
    tensors: Mapping[str, TensorSource]  # a tied one under each of its names
    kinds: Mapping[str, Kind]  # of the matrices that can take an update
    ties: Sequence[Sequence[str]]
    our_name: Callable[[str], str]
    by_token: Sequence[str]  # the tensors with a row for each token, the embedding first
    build_module: Callable[[], Any]  # transformers' model without its weights, for PEFT to work on
    dtype: str
    stacks: Mapping[str, Sequence[ExpertPart]] = field(default_factory=dict)  # that `tensors` has expert by expert
    # For the text half of a vision-language model: transformers' name for ours, and which names are not of this half.
    their_name: Callable[[str], str] = str
    is_elsewhere: Callable[[str], bool] = lambda name: False

    def has(self, their_name: str) -> bool:
        return (name := self.our_name(their_name)) in self.tensors or name in self.stacks

    def tied_to(self, name: str) -> Sequence[str]:
        """With the name itself."""
        return next((names for names in self.ties if name in names), [name])

    @property
    def vocabulary(self) -> int | None:
        return self.tensors[self.by_token[0]].shape[0] if self.by_token else None
