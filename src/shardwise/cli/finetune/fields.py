"""Finding the parts of an example among a row's columns, by the flags or by their usual names."""

import reprlib
from collections.abc import Mapping
from typing import Any

from shardwise.cli.finetune.columns import MEDIA_FIELDS, NAMES, SWITCHES, SYSTEM_FIELDS, folded, is_empty
from shardwise.cli.finetune.data_source import DataOptions
from shardwise.errors import InvalidArgument

_SETTINGS = (*SYSTEM_FIELDS, "tools", "chat_template_kwargs", *SWITCHES)
_WORDS = {"true": True, "false": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0, "": None}


class Fields:
    """`rest` holds what has not been taken. `unused` names the columns that a flag has passed over."""

    def __init__(self, row: Mapping[str, Any], options: DataOptions, is_untyped: bool) -> None:
        self.rest, self.mapped, self.unused = dict(row), dict[str, Any](), list[str]()
        self._taken = set(_SETTINGS)  # those are read from `rest`
        for part, column in options.column or []:
            if (key := find_column(row, column)) is not None:
                self._map(part, row[key])
        for column in options.named_columns:
            self.rest.pop(find_column(row, column) or "", None)
        for part in self.mapped:
            self.pass_over(part)
        self._name_settings(is_untyped)

    def keys(self, part: str) -> list[str]:
        """The columns that may hold it, and are not empty."""
        return [key for key, value in self.rest.items() if folded(key) in NAMES[part] and not is_empty(value)]

    def has(self, part: str) -> bool:
        return not is_empty(self.mapped.get(part)) or bool(self.keys(part))

    def has_column(self, part: str) -> bool:
        return part in self.mapped or any(folded(key) in NAMES[part] for key in self.rest)

    def take(self, part: str) -> Any:
        self._taken.add(part)
        if part in self.mapped:
            return None if is_empty(self.mapped[part]) else self.mapped[part]
        keys = self.keys(part)
        if part in ("text", "messages") and part in keys:  # the others are then checked against it
            keys = [part]
        first, *others = [self.rest.pop(key) for key in keys] or [None]
        if any(each != first for each in others):
            raise InvalidArgument(
                f"The columns {listed(keys)} could each be the {part}. Choose one, as in --column {part}={keys[0]}."
            )
        return first

    def check_mapped_are_taken(self) -> None:
        for part, value in self.mapped.items():
            if part not in self._taken and not is_empty(value):
                raise InvalidArgument(
                    f"An example of this form has no {part}, so the column that --column names for it "
                    f"({reprlib.repr(value)}) would be lost. Make it part of another, or leave that flag out."
                )

    def pass_over(self, part: str) -> None:
        for key in self.keys(part):
            self.unused.append(key)
            del self.rest[key]

    def _map(self, part: str, value: Any) -> None:
        if is_empty(former := self.mapped.get(part)):
            self.mapped[part] = value
        elif not is_empty(value):
            self.mapped[part] = f"{as_text(former, part)}\n\n{as_text(value, part)}"

    def _name_settings(self, is_untyped: bool) -> None:
        """Under the names and with the types that JSON would have."""
        self.rest |= {part: value for part, value in self.mapped.items() if part in _SETTINGS}
        for key in [key for key in self.rest if folded(key) in (*_SETTINGS, *MEDIA_FIELDS)]:
            name, value = folded(key), self.rest[key]
            if is_untyped and name in SWITCHES:
                answers = {} if name in ("label", "loss") else {"yes": True, "no": False}
                value = (_WORDS | answers).get(value.strip().lower(), value)
            elif is_untyped and value.strip() in ("[]", "{}"):
                value = None
            self.rest[key] = value
            if name in _SETTINGS and name not in self.rest and (name not in SWITCHES or is_untyped or value in (0, 1)):
                self.rest[name] = self.rest.pop(key)


def find_column(row: Mapping[str, Any], name: str) -> str | None:
    return name if name in row else next((key for key in row if folded(key) == folded(name)), None)


def as_text(value: Any, part: str) -> str:
    """How a float or a date was spelled is lost."""
    if type(value) not in (str, int):
        raise InvalidArgument(f"The {part} must be a string, not {str(value)[:80]} ({type(value).__name__}).")
    return str(value)


def listed(names: list[str]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:30])
