"""Telling the user, once, which options of the old tool have no effect here."""

from collections.abc import Iterable

from shardwise.errors import notice


def mention_unused(tool: str, options: Iterable[str]) -> None:
    if names := ", ".join(dict.fromkeys(options)):
        notice(f"These options only tune {tool}, and have no effect here: {names}.")
