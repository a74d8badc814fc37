"""What starting any kind of ranks needs: their places, and showing their progress."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from shardwise import native
from shardwise.engine.messages import Setup
from shardwise.errors import notice
from shardwise.ranks.host import Host
from shardwise.ranks.placement import place_ranks
from shardwise.ranks.pool import RankPool
from shardwise.startup.options import Options


class Loading(Protocol):
    pool: RankPool

    def wait_until_ready(self, seconds: float) -> bool: ...


def setups_for(options: Options, host: Host, devices: list[str], backend: str, expected_bytes: int = 0) -> list[Setup]:
    if native.is_built():
        native.instruction_set()  # refuses a wrong SHARDWISE_ISA before any rank starts
    else:
        notice("The native module was not built, so the slow reference back end runs. See `shardwise doctor`.")
    shares = options.shares_of(len(devices))
    placements = place_ranks(host.cores(), host.cpu_quota(), shares, options.threads)
    return [
        Setup(backend, device, placement, native.is_built(), int(expected_bytes * (share / sum(shares))))
        for device, placement, share in zip(devices, placements, shares, strict=True)
    ]


def show_loading(ranks: Loading, parameters: int) -> None:
    from huggingface_hub.utils.tqdm import tqdm

    with tqdm(total=parameters, desc="Loading weights", unit="", unit_scale=True, leave=False) as bar:
        while not ranks.wait_until_ready(0.1):
            if progress := int(ranks.pool.board.loaded.sum()) - bar.n:
                bar.update(progress)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Importing torch and transformers makes many lasting objects, and scanning them takes about a second."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
