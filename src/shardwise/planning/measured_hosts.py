"""Laying a model out on CPU hosts whose speeds are known: shares that fit, and tensor parallelism or stages."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.logger import warn
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.layout import Layout
from shardwise.planning.memory import MemoryBudget
from shardwise.planning.timing import Timing

Budget = TypeVar("Budget", bound=MemoryBudget)

_USEFUL_CONTEXT = 8192  # a longer one is not worth slower shares, unless max_context asks for it
_MARGINS = (1, 1.05, 1.1, 1.2, 1.5, math.inf)  # since heads and layers are dealt whole; the last follows memory alone
_TIMED_CONTEXT = 1024
_WORTH_STAGES, _WORTH_A_WARNING = 1.1, 1.5  # times the speed


def within_memory(
    available: AvailableDevices, devices: list[str], asked: Options, lay_out: Callable[[Options], Budget]
) -> Budget:
    """With shares that follow the hosts' speeds as far as each host has room."""
    layout = lay_out(options := available.options_on(devices, asked))
    if asked.shares or not available.has_cpu_speeds:
        return layout
    wanted = min(layout.context, asked.max_context or _USEFUL_CONTEXT, asked.kv_cache_tokens or layout.context)
    tokens = asked.kv_cache_tokens or layout.cache_tokens_for(wanted)
    needed = sum(each.weights + each.working + tokens * each.cache_per_token for each in layout.footprints) / asked.dp
    tried = [(layout.longest_context(available.free_memory), layout)]
    for margin in _MARGINS:
        if tried[-1][0] >= wanted:
            break
        if (roomier := available.options_on(devices, asked, margin * needed)).shares != options.shares:
            layout = lay_out(options := roomier)
            tried.append((layout.longest_context(available.free_memory), layout))
    return max(tried, key=lambda each: each[0])[1]


def faster_split(
    layout: Layout, available: AvailableDevices, asked: Options, lay_out: Callable[[Options], Layout]
) -> tuple[Options, Layout]:
    """Stages within the hosts, if tp is "auto" and a request is then estimated to decode faster."""
    grid, network = layout.grid, available.network
    if network is None or grid.pp > 1 or not available.splits_a_stage(grid.tp):
        return asked, layout
    tp = math.gcd(grid.tp, *(len(each.ranks) for each in available.machines))
    try:
        staged = lay_out(options := replace(asked, tp=tp, pp=grid.tp // tp))
    except InvalidArgument:  # such as too few layers
        return asked, layout
    contexts = [each.longest_context(available.free_memory) for each in (layout, staged)]
    if contexts[1] < max(1, min(contexts[0], asked.max_context or _USEFUL_CONTEXT)):
        return asked, layout
    timed = min(_TIMED_CONTEXT, layout.context)
    shared, apart = (Timing(each, available, timed, asked.sparsity).seconds_per_token(1) for each in (layout, staged))
    if shared > apart * (_WORTH_STAGES if asked.tp == "auto" else _WORTH_A_WARNING):
        reason = (
            f"The slowest link between the hosts takes {1e3 * network.latency:.2g} ms one way and carries "
            f"{8e-9 * network.bandwidth:.2g} Gbit/s. A token is estimated at {1e3 * shared:.1f} ms with {grid}, "
            f"and at {1e3 * apart:.1f} ms with {staged.grid}"
        )
        if asked.tp == "auto":
            warn(f"{reason}, so the model runs in stages. Give tp to choose for yourself.")
            return options, staged
        warn(f"{reason}.")
    return asked, layout
