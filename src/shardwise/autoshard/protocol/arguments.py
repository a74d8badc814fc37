"""Arguments travel as copies, so what a call changes in them must travel back."""

from dataclasses import dataclass
from typing import Any

import torch

from shardwise.autoshard.modules.outputs import is_cache
from shardwise.autoshard.modules.state import assign, state_of
from shardwise.errors import ShardwiseError


@dataclass(frozen=True)
class WithArguments:
    result: Any
    changed: dict[int | str, Any]  # by position or keyword


class Arguments:
    """A rank's side, made before the call."""

    def __init__(self, args: Any, kwargs: Any, with_containers: bool) -> None:
        """Containers count only for the user's code: transformers' generate rearranges them, and none relies on it."""
        self._given = {
            key: each
            for key, each in [*enumerate(args), *kwargs.items()]
            if isinstance(each, torch.Tensor | torch.Generator) or (with_containers and not is_cache(each))
        }
        self._before = {key: state_of(each) for key, each in self._given.items()}

    def added_to(self, result: Any) -> Any:
        changed = {key: each for key, each in self._given.items() if state_of(each) != self._before[key]}
        return WithArguments(result, changed) if changed else result


def written_back(result: Any, args: Any, kwargs: Any) -> Any:
    """The caller's side. Returns the call's own result."""
    if not isinstance(result, WithArguments):
        return result
    for key, value in result.changed.items():
        if assign(given := args[key] if isinstance(key, int) else kwargs[key], value) is not given:
            raise ShardwiseError(f"The model changes its argument {key!r} in a way that cannot be repeated here.")
    return result.result
