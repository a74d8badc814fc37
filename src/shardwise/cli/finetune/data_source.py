"""Where the data is, and the flags that say how to read it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwise.errors import InvalidArgument


@dataclass(frozen=True)
class DataSource:
    place: str
    hub: dict[str, Any] = field(default_factory=dict, repr=False)  # may hold a token
    split: str | None = None
    is_evaluation: bool = False

    def __post_init__(self) -> None:
        if not self.path.exists() or self.path.is_dir():
            raise InvalidArgument(f"DATA must be a file of JSON lines, and {self.place} is none.")

    def __str__(self) -> str:
        return self.place

    @property
    def path(self) -> Path:
        return Path(self.place).expanduser()

    def for_evaluation(self, place: str | None, split: str | None) -> "DataSource":
        """Other data with the same columns, or another split of this."""
        return replace(self, place=place or self.place, split=split, is_evaluation=True)
