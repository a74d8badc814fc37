"""The adapters that the operator named on the command line."""

from collections.abc import Iterable

from shardwise.errors import InvalidArgument


def read_adapters(flags: Iterable[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for flag in flags:
        name, _, place = flag.partition("=")
        if not name or not place:
            raise InvalidArgument(f"--adapters takes a name and a place, such as sql=./sql-lora, not {flag!r}.")
        if adapters.setdefault(name, place) != place:
            raise InvalidArgument(f"--adapters has two adapters named {name!r}. Give each its own name.")
    return adapters
