"""Reading a Batch's `sequences`, `prompts` and `segments`, for the layers with a recurrent state."""

import triton
import triton.language as tl


@triton.jit
def segments_of(sequences: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The first and the stop."""
    first = tl.load(sequences + 2 * index)
    return first, first + tl.load(sequences + 2 * index + 1)


@triton.jit
def segment_at(segments: tl.tensor, index: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """Its first token and their count, and the slots of its source and target."""
    own, held = segments + 4 * index, index < stop
    return tl.load(own, held, 0), tl.load(own + 1, held, 0), tl.load(own + 2, held, -1), tl.load(own + 3, held, -1)


@triton.jit
def turn_at(row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The programs of the grid's first axis take runs of T tokens in turn. Short prompts start with different ones."""
    return (tl.program_id(0) + row // T) % tl.num_programs(0)
