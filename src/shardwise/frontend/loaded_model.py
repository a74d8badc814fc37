"""What the models that take LLM's options but run through `load` have in common."""

from collections.abc import Collection, Mapping
from typing import Any

from shardwise.autoshard.handle.handle import client_of
from shardwise.config import LoadArguments
from shardwise.declarations import keywords_of
from shardwise.distributed.caller.local_pool import Rank
from shardwise.errors import InvalidArgument


class LoadedModel:
    _model: Any  # the handle

    @property
    def ranks(self) -> list[Rank]:
        return list(self._model.ranks)

    def check_open(self) -> None:
        """Raises RankFailed if a rank has died, and Closed after `close`."""
        client_of(self._model).session.pool.check_open()

    def close(self) -> None:
        self._model.close()


def load_arguments(options: Mapping[str, Any], own: Collection[str], what_it_does: str) -> dict[str, Any]:
    """All but `own`, which the caller uses itself."""
    for_load = {name: value for name, value in options.items() if name not in own}
    for name in (name for name in for_load if name not in keywords_of(LoadArguments)):
        raise InvalidArgument(f"{name} is for generating text, and {what_it_does}. Leave it out.")
    return for_load
