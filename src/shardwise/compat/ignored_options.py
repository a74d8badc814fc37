"""Telling the user, once, which options of the old tool have no effect here."""

from collections.abc import Iterable

from shardwise.logger import warn


def mention_unused(tool: str, options: Iterable[str]) -> None:
    if names := ", ".join(dict.fromkeys(options)):
        warn(f"These options only tune {tool}, and have no effect here: {names}.")
