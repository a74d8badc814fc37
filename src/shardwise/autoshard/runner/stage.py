"""A pipeline stage's part of a model on packed tokens.

Every stage runs the forward from its start, so positions and the like are computed where they are used. An earlier
stage's layer returns the rows that were handed over, and the stage's last layer ends the call.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from shardwise.autoshard.runner.route import Route
from shardwise.sharding.regions import paths_above
from shardwise.tensors.module_tree import named_tensors


@dataclass(frozen=True)
class Cut:
    layers: Sequence[str] = ()  # its own; none if there is only one stage
    earlier: Sequence[str] = ()
    later: Sequence[str] = ()
    spared: Sequence[str] = ()  # the modules outside the layers that it does without

    @staticmethod
    def of(route: Route, own: range, embedding: str | None) -> "Cut":
        """`embedding` names the token table, if only the first stage needs it."""
        names = [layer.module for layer in route.layers]
        earlier, later = names[: own.start], names[own.stop :]
        spared = [*[embedding] * bool(earlier), *[route.head] * bool(later)]
        return Cut(names[own.start : own.stop], earlier, later, list(filter(None, spared)))

    def runs(self, module: str) -> bool:
        """Whether that module, or the owner of that tensor, is this stage's."""
        return {module, *paths_above(module)}.isdisjoint([*self.earlier, *self.later, *self.spared])

    def withheld(self, model: nn.Module) -> set[str]:
        """The tensors that it holds under none of their names."""
        named = list(named_tensors(model))
        held = {id(tensor) for name, tensor in named if self.runs(name)}
        return {name for name, tensor in named if id(tensor) not in held}

    def own(self, modules: Iterable[str]) -> list[int]:
        return [index for index, module in enumerate(modules) if self.runs(module)]
