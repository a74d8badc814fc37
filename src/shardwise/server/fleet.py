"""The models of one server."""

from collections.abc import Sequence

from shardwise.server.api_error import ApiError
from shardwise.server.service import Service


class Fleet:
    def __init__(self, services: Sequence[Service]) -> None:
        self.services = services
        self.names = {name: each for each in services for name in (each.name, *each.entry.adapters)}

    def resolve(self, name: str | None) -> tuple[Service, str | None]:
        """The base model, and the adapter if `name` is one."""
        if name is None:
            return self.services[0], None
        if (service := self.names.get(name)) is None:
            known = ", ".join(map(repr, self.names))
            raise ApiError(404, f"This server has the model {known}, not {name!r}.", "model", "model_not_found")
        return service, None if name == service.name else name

    def close(self) -> None:
        for service in self.services:
            service.close()
