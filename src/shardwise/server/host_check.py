"""Keeping web pages from a server that has no key. A page can point its own site's name at a local address."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shardwise.errors import InvalidArgument
from shardwise.server.api_error import ApiError


def is_local(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"


def read_names(given: Iterable[str]) -> set[str]:
    """Each may come with a scheme or a port, which do not count."""
    names = {_name_in(each): each for each in given}
    if "" in names:
        raise InvalidArgument(f"--allowed-host takes a name such as llm.example.com, or *, not {names['']!r}.")
    return set(names)


class HostCheck:
    def __init__(self, allowed: Iterable[str], checks_host: bool) -> None:
        self._allowed, self._checks_host = set(allowed), checks_host

    def __call__(self, headers: Headers) -> None:
        host, origin = headers.get("host"), headers.get("origin", "")
        if host is not None and self._checks_host:
            self._check("Host", host)
        scheme, _, site = origin.lower().partition("://")
        # Desktop programs and browser extensions have schemes of their own.
        if scheme in ("http", "https", "null") and site != (host or "").lower():
            self._check("Origin", origin)

    def _check(self, header: str, value: str) -> None:
        name = _name_in(value)
        if not (is_local(name) or {name, "*"} & self._allowed):
            raise ApiError(
                403,
                f"The request's {header} is {value[:200]!r}, which is not this server's name. "
                "To allow it, start the server with --allowed-host NAME.",
                code="host_not_allowed",
            )


def _name_in(site: str) -> str:
    """Empty if it has none."""
    try:
        return (urlsplit(site if "://" in site else f"//{site}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
