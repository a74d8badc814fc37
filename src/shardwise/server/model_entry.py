"""What the operator said about one model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.server import limits


@dataclass(frozen=True)
class ModelEntry:
    name: str  # in the API
    model: str
    options: Mapping[str, Any]  # LLM's
    chat_template: str | None = None
    max_queue: int = limits.QUEUE
    adapters: Mapping[str, str] = field(default_factory=dict)  # each one's name in the API, and its folder or Hub id
