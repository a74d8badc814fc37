"""What the operator said about one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.config import LoadArguments
from shardwise.declarations import keywords_of
from shardwise.server import limits


@dataclass(frozen=True)
class ModelEntry:
    name: str  # in the API
    model: str
    options: Mapping[str, Any]  # LLM's
    chat_template: str | None = None
    max_queue: int = limits.QUEUE
    adapters: Mapping[str, str] = field(default_factory=dict)  # each one's name in the API, and its folder or Hub id
    inherited: frozenset[str] = frozenset()  # the options that came from flags, which are for all models

    @property
    def all_options(self) -> Mapping[str, Any]:
        return {**self.options, "adapters": self.adapters} if self.adapters else self.options

    def without_generation_flags(self) -> "ModelEntry":
        dropped = self.inherited.difference(keywords_of(LoadArguments), ["task"])
        return replace(self, options={name: value for name, value in self.options.items() if name not in dropped})
