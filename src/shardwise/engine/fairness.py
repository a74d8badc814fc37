"""Sharing steps and the cache between calls, however many sequences and tokens each has brought."""

from collections import OrderedDict
from collections.abc import Container, Iterable

from shardwise.backends.interface import Capacity
from shardwise.backends.platform import Quota
from shardwise.engine.sequence import Sequence

_LATE_POSITION = 1024
_YIELDING_STEPS = 16  # long enough for a client that has had its reply to send its next request


class RequestGroup:
    """The sequences of one call, or of one request to the server."""

    def __init__(self, step_tokens: int) -> None:
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.is_paused = False
        self.burst = step_tokens  # prompt tokens that no quota holds back, so that a usual prompt starts at once
        self.yielding = 0  # for this many more steps, its prompts go on as slowly as if others still decoded
        self.sequences = self.prompt_tokens = 0  # what is left of its quota in this step

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def blocks(self) -> int:
        return sum(each.blocks for each in self.running.values())

    @property
    def is_decoding(self) -> bool:
        return bool(self.running) and next(iter(self.running.values())).generated > 0

    @property
    def youngest(self) -> Sequence:
        return next(reversed(self.running.values()))

    def charge(self, prompt_tokens: int) -> None:
        """For one sequence's chunk."""
        self.sequences -= 1
        self.prompt_tokens -= prompt_tokens
        self.burst -= prompt_tokens

    def resting(self, ahead: Container[Sequence]) -> list[Sequence]:
        """Past the quota its sequences take turns. These have run last. Those `ahead` need not await their tokens."""
        ready = [each for each in self.running.values() if each in ahead or not each.awaits_token]
        return sorted(ready, key=lambda each: each.last_step)[self.sequences :]


def set_quotas(groups: list[RequestGroup], capacity: Capacity, least: Quota) -> None:
    if len(groups) == 1 and not groups[0].yielding:
        groups[0].sequences, groups[0].prompt_tokens = len(groups[0]), capacity.step_tokens
        return
    most = _most_sequences(sorted(map(len, groups)), capacity.step_outputs, least.sequences)
    decoding = [min(most, len(group.running)) if group.is_decoding else 0 for group in groups]
    all_decoding, long = sum(decoding), sum(group.burst <= 0 for group in groups)
    # Where nobody decodes, long prompts go in their order, and leave half of the step to new calls.
    undisturbed = capacity.step_tokens // (2 * long if 0 < long < len(groups) else 1)
    for group, own in zip(groups, decoding, strict=True):
        is_late = group.running and group.youngest.cached >= _LATE_POSITION
        least_tokens = least.late_prompt_tokens if is_late else least.prompt_tokens
        others = all_decoding - own
        group.sequences = most if len(groups) > 1 else len(group)
        group.prompt_tokens = max(others if others or group.yielding else undisturbed, least_tokens, group.burst)
        group.yielding = _YIELDING_STEPS if others else max(0, group.yielding - 1)


def _most_sequences(sizes: list[int], room: int, least: int) -> int:
    """For any one call: an equal part of the step, and no more than the smaller calls have together, or `least`."""
    if not sizes or sizes[-1] == 1:
        return 1
    taken = 0
    for index, size in enumerate(sizes):
        most = max(1, (room - taken) // (len(sizes) - index))
        if taken:
            most = min(most, max(least, taken))
        if size > most:
            return max(most, sizes[index - 1] if index else 0)
        taken += size
    return room


def next_to_admit(groups: Iterable[RequestGroup]) -> RequestGroup | None:
    """That with the fewest running, and of those the oldest."""
    able = (group for group in groups if group.waiting and group.sequences > 0 and group.prompt_tokens > 0)
    return min(able, key=lambda group: len(group.running), default=None)


def victim_for(own: RequestGroup, blocks: int, groups: Iterable[RequestGroup]) -> Sequence | None:
    """Another call's sequence that must give up its blocks: one that is paused, or one of many."""
    others = [each for each in groups if each is not own and len(each.running) > (not each.is_paused)]
    if (largest := max(others, key=lambda each: (each.is_paused, each.blocks), default=None)) is None:
        return None
    stays_larger = largest.blocks - largest.youngest.blocks >= own.blocks + blocks
    return largest.youngest if largest.is_paused or not own.running or stays_larger else None
