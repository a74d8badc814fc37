"""What the ranks need on their devices, and how large a cache then fits."""

import math
import operator
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

from shardwise.backends.cache_spec import CacheGroups, blocks_for
from shardwise.backends.interface import BLOCK_TOKENS, Capacity
from shardwise.backends.platform import FreeMemory, StepLimits
from shardwise.backends.registry import FALLBACK, choose_platform
from shardwise.combinations import Limit
from shardwise.config import Options
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.planning.devices import AvailableDevices, Machine, memories_of
from shardwise.sharding.sizes import format_bytes

_LEAST_CONTEXT = 256  # a model that leaves less room than this counts as not fitting
_WORTH_HALVING = 1.25  # times the context, for steps of half the size
_LEAST_SLOTS = 2  # a sequence's, and the snapshot that it starts from
_FEW_SLOTS = 32  # which are worth more than the end of a long context
# The default for a replica's slots, if that is between one and eight for each sequence of a step.
_STATE_BYTES = 4 << 30


class NotEnoughMemory(ShardwiseError):
    def __init__(self, message: str, device: str = "cpu") -> None:
        super().__init__(message)
        self.device = device


@dataclass(frozen=True)
class Footprint:
    weights: int
    working: int
    cache_per_token: int
    state_per_slot: int = 0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class CacheSize:
    tokens: int
    context: int  # the longest sequence: less than the layout's own if the cache is smaller
    capacity: Capacity


class MemoryBudget(ABC):
    """What the layouts of the decoder and of any other language model share. Theirs end with `_complete`."""

    def __init__(
        self,
        dtype: str,
        devices: list[str],
        options: Options,
        context: int,
        limit: int | None,
        machines: Sequence[Machine],
        uncut_tokens: int = 0,
    ) -> None:
        """A step must be able to take `uncut_tokens` beside one token for each output."""
        self.dtype, self.devices, self._options = dtype, devices, options
        self.platform = platform = choose_platform(options.backend, devices)
        self.grid = grid = options.grid_of(len(devices))
        self.shares = options.shares_of(grid.tp * grid.pp)
        self.kv_dtype = dtype if options.kv_dtype == "auto" else options.kv_dtype
        self._memories, self.spread = memories_of(devices, machines), 1
        # Beside the first rank, for a vision tower. The cache leaves it free, unless it is too small then.
        self.reserved = 0
        self.context = options.max_context or context
        tokens, outputs = platform.step_limits(devices)
        tokens = min(tokens, max(tokens // grid.pp, outputs))  # so that even one prompt keeps several stages busy
        self.step, self._uncut_tokens = StepLimits(max(tokens, uncut_tokens + outputs), outputs), uncut_tokens
        self.draft: Any = None  # its layout
        self._process = Footprint(0, platform.process_bytes_on(devices, grid.tp), 0)
        self._wanted_tokens = max(self.context, platform.default_cache_tokens(devices, self.context))
        if self.context > (limit or math.inf):
            raise InvalidArgument(f"max_context is {self.context}, but the model's positions end at {limit}.")

    def _complete(self, has_states: bool, is_draft: bool) -> None:
        """Once the plan and any draft are laid out."""
        # A draft reads the whole text, under the model's block numbers.
        self.cache_groups = CacheGroups() if self.draft or is_draft else self._cache_groups()
        self.has_states: bool = has_states or bool(self.draft and self.draft.has_states)
        if not self.has_states and not is_draft:
            self._options.check_against(Limit.NO_RECURRENT_LAYERS)
        self._count_footprints()

    @abstractmethod
    def _cache_groups(self) -> CacheGroups: ...

    @abstractmethod
    def _own_footprints(self) -> list[Footprint]:
        """By each rank of a replica, without the draft."""

    @abstractmethod
    def _own_parameters(self) -> int:
        """That the ranks of a replica read, without the draft."""

    @property
    def parameters(self) -> int:
        """That the ranks read in all."""
        return self.grid.dp * self._own_parameters() + (self.draft.parameters if self.draft else 0)

    @property
    def block_tokens(self) -> int:
        return BLOCK_TOKENS * self.spread

    def replica_footprints(self) -> list[Footprint]:
        """With the draft, which is on the first stage's ranks."""
        own, of_draft = self._own_footprints(), self.draft.replica_footprints() if self.draft else []
        return [*map(operator.add, own, of_draft), *own[len(of_draft) :]]

    def adapt_to(self, available: AvailableDevices) -> Self:
        """To small and integrated GPUs. Steps shrink until the model fits, and while that adds much context."""
        if any(gpu.is_integrated for gpu in available.gpus):  # the rest of the machine needs the same memory
            self._wanted_tokens = max(self.context, FALLBACK.default_cache_tokens(self.devices, self.context))
        while (step := self.step).outputs > self.platform.smallest_step(self.devices).outputs:
            if (context := self.longest_context(available.free_memory)) == self.context:
                break
            self._set_step(StepLimits(step.tokens // 2, step.outputs // 2))
            if context and self.longest_context(available.free_memory) < min(self.context, _WORTH_HALVING * context):
                self._set_step(step)
                break
        return self

    def longest_context(self, free_memory: FreeMemory) -> int:
        """0 if the model does not fit."""
        try:
            return self.fit_cache(free_memory).context
        except NotEnoughMemory:
            return 0

    def cache_tokens_for(self, length: int) -> int:
        """The least kv_cache_tokens that holds one such sequence. Windows make it less than the length."""
        groups, block = self.cache_groups, self.block_tokens
        return blocks_for(groups.blocks_held(length, block), len(groups)) * block

    def fit_cache(self, free_memory: FreeMemory, wanted_tokens: int = 0, wanted_slots: int = 0) -> CacheSize:
        """`wanted_tokens` and `wanted_slots` raise the default sizes."""
        asked, block = self._options.kv_cache_tokens, self.block_tokens
        tokens = blocks_for(asked or max(wanted_tokens, self._wanted_tokens), block) * block
        least = tokens if asked else self.cache_tokens_for(min(self.context, _LEAST_CONTEXT))
        least_slots, slots = self._slot_counts(wanted_slots)
        rooms = []
        for memory in dict.fromkeys(self._memories):
            ranks = [each for each, own in zip(self.footprints, self._memories, strict=True) if own == memory]
            weights, per_token = (sum(each.weights for each in ranks), sum(each.cache_per_token for each in ranks))
            per_slot = sum(each.state_per_slot for each in ranks)
            fixed = weights + sum(each.working for each in ranks) + least_slots * per_slot
            free, owner = free_memory[memory]
            room = int(free * self._options.memory_fraction) - fixed
            if room < least * per_token:
                needed = fixed + least * per_token
                states = f", {format_bytes(least_slots * per_slot)} the {least_slots} state_slots" if per_slot else ""
                raise NotEnoughMemory(
                    f"Not enough memory: the model needs {format_bytes(needed)} ({needed:,} bytes), of which "
                    f"{format_bytes(weights)} are weights{states} and {format_bytes(least * per_token)} a "
                    f"cache of {least} tokens. {owner[0].upper()}{owner[1:]} leaves {format_bytes(free)} "
                    f"({free:,} bytes) free, and memory_fraction allows {self._options.memory_fraction:g} of that. "
                    "Free some memory, or use quantize, a 16-bit dtype, a lower kv_cache_tokens or more devices.",
                    self.devices[self._memories.index(memory)],
                )
            if memory == self._memories[0] and room - self.reserved >= least * per_token:
                room -= self.reserved
            rooms.append((room, per_token, per_slot))
        for room, per_token, per_slot in rooms:
            if per_slot:
                # The states get a few slots, or half of what a whole context leaves, or all that the KV cache does.
                spare = room - per_token * min(tokens, self.cache_tokens_for(self.context))
                share = max(min(room // 4, _FEW_SLOTS * per_slot), spare // 2, room - per_token * tokens)
                slots = min(slots, least_slots + min(share, room - per_token * least) // per_slot)
        for room, per_token, per_slot in rooms:
            if per_token:
                tokens = min(tokens, (room - (slots - least_slots) * per_slot) // (per_token * block) * block)
        context = bisect_right(range(1, self.context + 1), tokens, key=self.cache_tokens_for)
        groups, sparsity = self.cache_groups, self._options.sparsity
        blocks = tokens // block * len(groups)
        capacity = Capacity(*self.step, blocks, context=context, sparsity=sparsity, spread=self.spread, groups=groups)
        return CacheSize(tokens, context, replace(capacity, state_slots=slots))

    def _set_step(self, step: StepLimits) -> None:
        self.step = step._replace(tokens=max(step.tokens, self._uncut_tokens + step.outputs))
        if self.draft:
            self.draft._set_step(self.step)
        self._count_footprints()

    def _count_footprints(self) -> None:
        self.footprints = [each + self._process for each in self.replica_footprints()] * self._options.dp

    def _slot_counts(self, wanted: int) -> tuple[int, int]:
        """The least that will do, and how many there are if memory is ample."""
        if not self.has_states:
            return 0, 0
        if asked := self._options.state_slots:
            return asked, asked
        per_slot = sum(each.state_per_slot for each in self.footprints) // self._options.dp
        by_size = min(8 * self.step.outputs, _STATE_BYTES // max(1, per_slot))
        return _LEAST_SLOTS, max(wanted, self.step.outputs, by_size)
