"""Keeping web pages from a server that has no key. A page can point its own site's name at a local address."""

import ipaddress
import re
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


def read_origins(given: Iterable[str]) -> set[str]:
    """As browsers spell them."""
    origins = set()
    for each in given:
        origin = each.lower().removesuffix("/")
        if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", origin):
            raise InvalidArgument(f"--allowed-origin takes an origin such as https://app.example.com, not {each!r}.")
        origins.add(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins


class HostCheck:
    def __init__(self, allowed: Iterable[str], checks_host: bool, origins: Iterable[str] = ()) -> None:
        self._allowed, self._checks_host, self._origins = set(allowed), checks_host, set(origins)

    def __call__(self, headers: Headers) -> None:
        host, origin = headers.get("host"), headers.get("origin", "")
        if host is not None and self._checks_host:
            self._check("Host", host)
        if {origin, "*"} & self._origins:
            return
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
                "To allow it, start the server with --allowed-host NAME"
                f"{', or with --allowed-origin for a web page' * (header == 'Origin')}.",
                code="host_not_allowed",
            )


def _name_in(site: str) -> str:
    """Empty if it has none."""
    try:
        return (urlsplit(site if "://" in site else f"//{site}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
