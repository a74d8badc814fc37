"""Making room for a model under the memory limit."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

from shardwise.server.api_error import ApiError
from shardwise.server.memory import free_closed_models
from shardwise.server.service import Service

_WAIT_SECONDS = 120  # for the requests of a model that must leave
_log = logging.getLogger(__name__)


async def make_room(services: Sequence[Service], room: int, is_wanted: Callable[[], bool]) -> bool:
    """Evicts until the loaded models take at most `room`. A busy one takes no new requests, and leaves when idle.

    False if it gave up waiting for one, because the room is no longer wanted.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    try:
        while victims := choose_victims(_sizes(services), max(0, room)):
            for each in services:
                each.set_leaving(each in victims)
            if busy := next((each for each in victims if each.is_in_use), None):
                if not is_wanted():
                    return False
                if time.monotonic() > deadline:
                    raise ApiError(503, f"There is no room for the model while {busy.name} is busy. Try again later.")
                await asyncio.sleep(0.05)
            else:
                await _evict(victims[0])
    finally:
        for each in services:
            each.set_leaving(False)
    return True


def choose_victims(sizes: Mapping[Service, int], room: int) -> list[Service]:
    """The idlest, but none that could stay once the others of them have left."""
    kept = 0
    victims = []
    # One that is already leaving stays chosen, or two busy models could take turns for ever.
    for each in sorted(sizes, key=lambda each: (each.is_in_use, not each.is_leaving, each.last_used), reverse=True):
        if kept + sizes[each] <= room:
            kept += sizes[each]
        else:
            victims.append(each)
    return victims


def _sizes(services: Sequence[Service]) -> dict[Service, int]:
    return {each: each.claim.held(each.model.ranks) for each in services if each.model and each.claim}


async def _evict(service: Service) -> None:
    assert service.model
    close, service.model = service.model.close, None
    service.evictions += 1
    await asyncio.to_thread(close)
    del close
    await asyncio.to_thread(free_closed_models)
    _log.info("Evicted %s.", service.name)
