"""Dividing the memory among several models. Left alone, each would size its KV cache to all that is free."""

import contextlib
import gc
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.checkpoint.catalog import guess_weight_bytes
from shardwise.config import Options
from shardwise.distributed.caller.local_pool import Rank
from shardwise.errors import InvalidArgument
from shardwise.frontend.model_identity import Snapshot
from shardwise.host import Host
from shardwise.logger import without_warnings
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.sources import adapted_source
from shardwise.server.model_entry import ModelEntry
from shardwise.sharding.sizes import format_bytes
from shardwise.system import trim_heap

_LEAST_ROOM = 512_000_000  # beside a model's weights, for its processes, activations and a useful KV cache


class Claim:
    """One model's part. Making it downloads the model."""

    def __init__(self, entry: ModelEntry, has_kv_cache: bool) -> None:
        self.name, self.has_kv_cache, self._options = entry.name, has_kv_cache, Options(**entry.options)
        self.is_sized_by_hand = bool({"kv_cache_tokens", "memory_fraction"} & entry.options.keys())
        options, files = self._options, Snapshot(entry.model, entry.all_options).files["weights"]
        guess = guess_weight_bytes(adapted_source(entry.model, options).whole, options.dtype, options.quantize)
        weights = guess or sum(each.path.stat().st_size for each in files)
        self.expected = weights * options.dp + TORCH_PROCESS_BYTES * (not has_kv_cache)  # until it has been loaded
        self.budget: int | None = None
        self._by_rank: list[int] = []

    def free_memory(self) -> dict[str, int]:
        """By device, of those that it may run on."""
        with without_warnings():
            found = AvailableDevices.find(self._options, Host())
        return {device: found.free_memory[device][0] for device in found.choices[-1]}

    def options(self) -> dict[str, Any]:
        """Those that keep it within its budget, if it is loaded now."""
        if self.budget is None:
            return {}
        free = max(1, sum(self.free_memory().values()))
        return {"memory_fraction": min(self._options.memory_fraction, self.budget / free)}

    def measure(self, ranks: Sequence[Rank]) -> None:
        """Just after loading. A KV cache on the CPU is still empty then, and counts as full."""
        self._by_rank = [max(rank.weight_bytes, _held_on_cpu(rank)) + rank.cache_bytes for rank in ranks]
        self.expected = sum(self._by_rank)

    def held(self, ranks: Sequence[Rank]) -> int:
        """Ranks on torch keep some of the memory that their calls have used."""
        return sum(map(max, self._by_rank, map(_held_on_cpu, ranks)))


def set_budgets(claims: Sequence[Claim], limit: int | None) -> None:
    for claim in claims:
        if limit and claim.expected > limit:
            raise InvalidArgument(
                f"{claim.name} needs at least {format_bytes(claim.expected)}, and --max-memory is "
                f"{format_bytes(limit)}. Raise the limit, or quantize the model."
            )
    free = {} if limit else {claim: claim.free_memory() for claim in claims}
    for claim in (each for each in claims if each.has_kv_cache):
        others = [each for each in claims if each is not claim and (limit or free[each].keys() & free[claim].keys())]
        if claim.is_sized_by_hand or not others:
            claim.budget = limit
        else:
            total = limit or int(Options.memory_fraction * sum(free[claim].values()))
            claim.budget = _budget(claim, others, total)


def _budget(claim: Claim, others: Sequence[Claim], total: int) -> int:
    """It leaves room for as many of the others as it can, and shares the rest equally with those."""
    beside = sorted(others, key=lambda each: each.expected)
    while beside:
        spare = total - sum(each.expected for each in (claim, *beside))
        if (share := spare // (1 + sum(each.has_kv_cache for each in beside))) >= _LEAST_ROOM + claim.expected // 8:
            return claim.expected + share
        beside.pop()
    return total


def free_closed_models() -> None:
    """A tokenizer can take hundreds of MB. It lies in reference cycles, among the objects that the server froze."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    trim_heap()


def resident_bytes(rank: Rank) -> int | None:
    if rank.host != "localhost":
        return None
    with contextlib.suppress(OSError):  # a dead rank, or no Linux
        return int(Path(f"/proc/{rank.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None


def _held_on_cpu(rank: Rank) -> int:
    return (resident_bytes(rank) or 0) if rank.device == "cpu" else 0
