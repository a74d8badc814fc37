"""What `cache_ids` and `start_ids` mean: the old cache's rows, kept as ids. The ranks reuse any start they know."""

from typing import Any, NamedTuple

import torch

from shardwise.errors import InvalidArgument


class SlotRow(NamedTuple):
    slot: int
    ids: list[int]  # all that the slot holds, with any padding on the left
    start: int  # the first that is no padding
    given: int  # how many of them came in this call

    @property
    def prompt(self) -> list[int]:
        return self.ids[self.start :]


def read_integers(name: str, value: Any, shapes: dict[str, tuple[int, ...]] | None = None) -> torch.Tensor:
    """`shapes` are those allowed, each by its description. By default it is any batch of rows."""
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor and not value.is_floating_point() and value.dtype != torch.bool and value.numel():
        fits = value.shape in shapes.values() if shapes else value.ndim == 2
        if fits and value.min() >= 0:
            return torch.as_tensor(value)
    wanted = " or ".join(f"{each} = {list(shape)}" for each, shape in shapes.items()) if shapes else "[rows, tokens]"
    found = f"{value.dtype} {list(value.shape)}" if is_tensor else type(value).__name__
    raise InvalidArgument(f"{name} must be a tensor of integers from 0 up, of shape {wanted}, not {found}.")


class Slots:
    """Under padding on the left, a row's place is its slot, and `start_ids` has its first column. Otherwise that names
    its slot, and zeros in `cache_ids` mark the padding."""

    def __init__(self, pads_right: bool) -> None:
        self.pads_right = pads_right
        self._held: dict[int, list[int]] = {}

    def read(self, input_ids: Any, cache_ids: Any, start_ids: Any) -> list[SlotRow]:
        """The sequences that a call stands for. Nothing changes until they are kept."""
        count, width = read_integers("input_ids", input_ids).shape
        if cache_ids is None:
            cache_ids = torch.arange(width)
        read_integers("cache_ids", cache_ids, {"[tokens]": (width,), "[rows, tokens]": (count, width)})
        slots, starts = list(range(count)), [0] * count
        if start_ids is not None:
            read_integers("start_ids", start_ids, {"[rows]": (count,), "[rows, 1]": (count, 1)})
            if self.pads_right:
                slots = start_ids.flatten().tolist()
            else:
                starts = start_ids.flatten().tolist()
        if len(set(slots)) < count:
            raise InvalidArgument(
                f"With padding on the right, start_ids gives each row a slot of its own, not {slots}."
            )
        return list(map(self._row, slots, starts, input_ids.tolist(), cache_ids.expand(count, width).tolist()))

    def keep(self, rows: list[SlotRow]) -> None:
        if not self.pads_right:  # a batch is replaced as a whole
            self.clear()
        self._held |= {row.slot: row.ids for row in rows}

    def clear(self) -> None:
        self._held = {}

    def _row(self, slot: int, start: int, tokens: list[int], positions: list[int]) -> SlotRow:
        first, held = positions[0], self._held.get(slot, [])
        given = next((place for place, each in enumerate(positions) if each != first + place), len(positions))
        if given < len(positions) and (not self.pads_right or any(positions[given:])):
            padding = " and then be 0 for padding" if self.pads_right else ""
            raise InvalidArgument(f"cache_ids must count up by one{padding}, not {positions}.")
        if first > len(held):
            raise InvalidArgument(
                f"cache_ids goes on at position {first}, but sequence {slot} has only {len(held)} tokens. "
                "Pass the earlier ones first."
            )
        if start >= first + given:
            raise InvalidArgument(f"start_ids has {start} for sequence {slot}, which ends at {first + given - 1}.")
        return SlotRow(slot, held[:first] + tokens[:given], start, given)
