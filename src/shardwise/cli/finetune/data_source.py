"""Where the data is, and the flags that say how to read it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from shardwise.cli.finetune.columns import PARTS, folded
from shardwise.declarations import Group, Option, check_fields, spelling
from shardwise.errors import InvalidArgument

DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".parquet", ".arrow", ".zip"}
_FILE_SUFFIXES = {*DATA_SUFFIXES, ".xlsx", ".xls", ".ods"}


def _pairs(flags: list[str]) -> list[tuple[str, str]]:
    return [(folded(part), column) for part, _, column in (each.partition("=") for each in flags)]


@dataclass(kw_only=True)
class DataOptions:
    """Their effect shows in the digest of the tokens, so a run's record does not keep them."""

    split: Annotated[str | None, Option(Group.DATA, metavar="NAME")] = None
    """The split of a folder or of a data set on the Hub. Default: train."""
    dataset_config: Annotated[str | None, Option(Group.DATA, metavar="NAME")] = None
    """The configuration (subset) of a data set that has several."""
    dataset_revision: Annotated[str | None, Option(Group.DATA)] = None
    """The branch, tag or commit of a data set on the Hub."""
    column: Annotated[
        list[tuple[str, str]] | None, Option(Group.DATA, parse=_pairs, metavar="PART=COLUMN", flag="repeated")
    ] = None
    """The column that holds a part of each example, such as prompt=title or completion=body."""
    ignore_column: Annotated[list[str] | None, Option(Group.DATA, metavar="COLUMN", flag="repeated")] = None
    """A column to read the data without."""
    raw_prompts: Annotated[bool, Option(Group.DATA)] = False
    """Join a prompt and its completion as they are, without the chat template."""
    sample_by: Annotated[Literal["line", "paragraph", "document"], Option(Group.DATA)] = "line"
    """What makes one example in a plain text file: a line, a paragraph or the whole document."""

    def __post_init__(self) -> None:
        check_fields(self, spelling)
        for part, column in self.column or []:
            if part not in PARTS or not column:
                swapped = f" Did you mean {folded(column)}={part}?" if folded(column) in PARTS else ""
                raise InvalidArgument(
                    f"--column takes PART=COLUMN, where PART is one of {', '.join(PARTS)}, not "
                    f"{part}{'=' * bool(column)}{column}.{swapped}"
                )

    @property
    def named_columns(self) -> list[str]:
        return [*(column for _, column in self.column or []), *(self.ignore_column or [])]


@dataclass(frozen=True)
class DataSource:
    place: str
    hub: dict[str, Any] = field(default_factory=dict, repr=False)  # may hold a token
    options: DataOptions = field(default_factory=DataOptions)
    is_evaluation: bool = False

    def __post_init__(self) -> None:
        path = self.path
        if not self.place or not (path.exists() or self._may_be_on_hub):
            raise InvalidArgument(
                f'There is no file or folder {self.place!r}. A data set on the Hub has a name like "owner/name".'
            )
        if not self.is_file:
            return
        for name in ("split", "dataset_config", "dataset_revision"):
            if value := getattr(self.options, name):
                flag = "--eval-split" if self.is_evaluation else spelling(name)
                raise InvalidArgument(f"{flag} {value} is for a folder or a data set on the Hub, and {path} is a file.")

    def __str__(self) -> str:
        return self.place

    @property
    def path(self) -> Path:
        return Path(self.place).expanduser()

    @property
    def is_file(self) -> bool:
        """A pipe is one too."""
        return self.path.exists() and not self.path.is_dir()

    def for_evaluation(self, place: str | None, split: str | None) -> "DataSource":
        """Other data with the same columns, or another split of this."""
        options = replace(self.options, split=split)
        if place not in (None, self.place):
            options = replace(options, dataset_config=None, dataset_revision=None)
        return replace(self, place=place or self.place, options=options, is_evaluation=True)

    @property
    def _may_be_on_hub(self) -> bool:
        """A mistyped path is not sent there."""
        is_like_file = not _FILE_SUFFIXES.isdisjoint(each.lower() for each in self.path.suffixes)
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.place)) and not is_like_file
