"""The few shapes that steps are padded to, so that one graph serves many steps."""

from shardwise.backends.cuda.batch import MOST_PADDING, TILE_TOKENS, Shape
from shardwise.backends.cuda.device import pieces_of, power_of_two
from shardwise.backends.interface import Capacity

_MOST_TOKENS = 2048  # with more, launching takes less time than running, and graphs would hold much memory
_FEW_CHUNKS = 16
_LEAST_TILES, _LEAST_ADAPTERS = 8, 4


class Buckets:
    def __init__(self, capacity: Capacity) -> None:
        self._outputs = capacity.step_outputs
        self.most_tokens = max(capacity.step_outputs, min(capacity.step_tokens, _MOST_TOKENS))

    def padded(self, shape: Shape) -> Shape:
        tokens = min(self.most_tokens, _rounded_up(shape.tokens))
        if shape.adapters:
            shape = shape._replace(adapters=max(_LEAST_ADAPTERS, power_of_two(shape.adapters)))
        if not shape.tiles:
            outputs = self.rows(shape.outputs)
            tokens = outputs if shape.wants_all else tokens
            return shape._replace(tokens=tokens, outputs=outputs, singles=tokens, chunks=tokens)
        # Spare rows and tiles cost little beside a prompt, so they come in few sizes.
        needed = max(shape.outputs, shape.singles, shape.chunks)
        rows = min(tokens, *(each for each in (_FEW_CHUNKS, self._outputs, tokens) if each >= needed))
        tiles = min(tokens, max(_LEAST_TILES, 2 * tokens // TILE_TOKENS, power_of_two(shape.tiles)))
        outputs = min(rows, self._outputs) if shape.outputs else 0
        return Shape(tokens, outputs, rows, tiles, rows + 1, False, True, *shape[7:])

    def rows(self, outputs: int) -> int:
        return outputs and min(self._outputs, _rounded_up(outputs))

    def decoding(self) -> list[Shape]:
        """For one token from each sequence, smallest first."""
        counts = dict.fromkeys(map(self.rows, range(1, self._outputs + 1)))
        return [Shape(count, count, count, 0, count, wants_all=True) for count in counts]

    def prompting(self) -> list[Shape]:
        """For a few prompts beside a few sequences that decode, and then beside many."""
        sizes = dict.fromkeys(min(self.most_tokens, _rounded_up(each)) for each in range(2, self.most_tokens + 1))
        beside = (1, min(self._outputs, _FEW_CHUNKS + 1))
        shapes = (Shape(tokens, rows, rows, 1, rows) for rows in beside for tokens in sizes if tokens >= rows)
        return list(dict.fromkeys(map(self.padded, shapes)))


def _rounded_up(rows: int) -> int:
    step = min(MOST_PADDING, max(32, power_of_two(rows) // 8))
    return power_of_two(rows) if rows < 32 else pieces_of(rows, step) * step
