"""The layouts worth considering on described hardware, and what each would give."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from shardwise.config import MAX_RANKS, Options
from shardwise.errors import InvalidArgument
from shardwise.planning.hardware import Hardware
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.memory import NotEnoughMemory
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.timing import Timing
from shardwise.quantization.schemes import smaller_schemes
from shardwise.sharding.grid import Grid

_TIE = 0.95  # a layout with this much of the best throughput is as good, and its latency decides


class Workload(NamedTuple):
    batch: int  # requests at once, over all replicas
    context: int  # tokens that each has


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    hosts: int  # that it uses
    obstacle: str = ""  # why it does not fit
    cache_tokens: int = 0  # in each replica
    cache_split: str | None = None  # where it must be stated
    enlarges_cache: bool = False  # beyond the default
    state_slots: int | None = None  # where the default is too few
    running: int = 0  # of the batch; the others wait
    is_short_of_cache: bool = False
    seconds_per_token: float = math.inf  # for one request alone
    tokens_per_second: float = 0


@dataclass(frozen=True)
class Candidates:
    model_config: ModelConfig
    model: ModelWeights
    draft: ModelWeights | None
    hardware: Hardware
    workload: Workload

    def estimate(self, grid: Grid) -> Estimate:
        """`LLM` splits the cache by position for the longest context, which this workload may not need."""
        usual = self._estimate(grid, self.model_config.options)
        if usual.layout.spread == 1 or self.model_config.options.cache_split != "auto":
            return usual
        by_heads = self._estimate(grid, replace(self.model_config.options, cache_split="heads"))
        return replace(by_heads, cache_split="heads") if by_heads.tokens_per_second > usual.tokens_per_second else usual

    def _estimate(self, grid: Grid, asked: Options) -> Estimate:
        """Memory is settled by the code that settles it for `LLM`."""
        available, (batch, context) = self.hardware.available_for(grid, asked.cluster == "torchrun"), self.workload
        shares = asked.shares if (asked.tp, asked.pp) == (grid.tp, grid.pp) else None
        options = replace(asked, tp=grid.tp, pp=grid.pp, dp=grid.dp, shares=shares)
        placed = ModelConfig(self.model_config.name, options, self.model_config.host, available)
        layout, hosts = placed.lay_out(self.model, self.draft), len(available.machines)
        try:
            default = layout.fit_cache(available.free_memory)
        except NotEnoughMemory as error:
            return Estimate(layout, hosts, str(error))
        if default.context < context:
            return Estimate(layout, hosts, f"The cache has room for only {default.context:,} of the context's tokens.")
        per_request = layout.cache_tokens_for(context)
        wanted = min(-(-batch // grid.dp), layout.step.outputs * grid.pp)  # by one replica
        fitted = layout.fit_cache(available.free_memory, wanted * per_request, 2 * wanted)
        tokens, capacity = fitted.tokens, fitted.capacity
        requests = min(wanted, tokens // per_request, capacity.most_sequences if layout.spec.state_shapes else wanted)
        running = min(batch, requests * grid.dp)
        timing = Timing(layout, available, context, options.sparsity)
        return Estimate(
            layout,
            hosts,
            cache_tokens=tokens,
            cache_split="positions" if layout.spread > 1 else None,
            enlarges_cache=tokens > default.tokens,
            state_slots=capacity.state_slots if requests > default.capacity.most_sequences > 0 else None,
            running=running,
            is_short_of_cache=requests < wanted,
            seconds_per_token=timing.seconds_per_token(1),
            tokens_per_second=running / timing.seconds_per_token(requests, min(grid.dp, running)),
        )

    def search(self, fixed: Mapping[str, int]) -> list[Estimate]:
        """For each tp, more stages until the batch fits. Beyond that, replicas are as fast and have no hops."""
        found = []
        for tp in self._tp_sizes():
            grids = [grid for grid in self._grids(tp) if fixed.items() <= grid._asdict().items()]
            for grid in [grid for grid in grids if self._may_fit(grid)] or grids[-1:]:
                found.append(estimate := self.estimate(grid))
                if not estimate.obstacle and not estimate.is_short_of_cache:
                    break
        if not found:
            given = " and ".join(f"{name}={size}" for name, size in fixed.items())
            raise InvalidArgument(f"No layout with {given} uses just {self.hardware.devices} devices. Give --tp too.")
        return found

    def remedies(self) -> Iterator[tuple["Candidates", Grid]]:
        """Single changes with which the model fits: none but the layout, or else fewer bits, and more hosts."""
        if grid := self.fitting_grid():
            yield self, grid
            return
        kinds = smaller_schemes(self.model.quantize)
        for rounded in (replace(self, model=replace(self.model, quantize=kind)) for kind in kinds):
            if grid := rounded.fitting_grid():
                yield rounded, grid
                break
        counts = range(self.hardware.hosts + 1, MAX_RANKS // self.hardware.devices_per_host + 1)
        grid_on = cache(lambda count: self._on_hosts(count).fitting_grid())
        fewest = counts.start + bisect_left(counts, True, key=lambda count: grid_on(count) is not None)
        if fewest in counts and (grid := grid_on(fewest)):
            yield self._on_hosts(fewest), grid

    def _on_hosts(self, count: int) -> "Candidates":
        return replace(self, hardware=replace(self.hardware, hosts=count))

    def fitting_grid(self) -> Grid | None:
        """One replica on all the devices, if any such fits. The widest stages within a host are tried first."""
        sizes = sorted(self._tp_sizes(), key=lambda tp: (tp > self.hardware.devices_per_host, -tp))
        grids = (Grid(tp, min(self.hardware.devices // tp, self._most_stages)) for tp in sizes)
        return next((grid for grid in grids if self._may_fit(grid) and not self.estimate(grid).obstacle), None)

    def _tp_sizes(self) -> list[int]:
        """Equal parts of a host, or whole hosts."""
        devices, per_host = self.hardware.devices, self.hardware.devices_per_host
        sizes = [tp for tp in range(1, devices + 1) if devices % tp == 0 and 0 in (per_host % tp, tp % per_host)]
        most = max(mixer.most_ranks for mixer in self.model.spec.mixers.values())
        return [tp for tp in sizes if tp <= most]

    def _grids(self, tp: int) -> list[Grid]:
        """That use every device, fewest stages first."""
        stages = self.hardware.devices // tp
        return [Grid(tp, pp, stages // pp) for pp in range(1, min(stages, self._most_stages) + 1) if stages % pp == 0]

    @property
    def _most_stages(self) -> int:
        return len(self.model.spec.inseparable)

    def _may_fit(self, grid: Grid) -> bool:
        """Spares laying out what could not even hold the weights."""
        return self._weight_bytes <= grid.tp * grid.pp * self.hardware.device_memory

    @cached_property
    def _weight_bytes(self) -> int:
        return Layout(self.model, ["cpu"], Options()).footprints[0].weights


def recommend(estimates: list[Estimate]) -> Estimate | None:
    most = max(each.tokens_per_second for each in estimates)
    best = [each for each in estimates if not each.obstacle and each.tokens_per_second >= _TIE * most]
    return min(best, key=lambda each: each.seconds_per_token, default=None)
