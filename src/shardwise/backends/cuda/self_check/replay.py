"""Whether the graph of the whole model gives what its launches do. A model's own code may hold what no graph can."""

import numpy as np

from shardwise.backends.cuda.runner import CudaRunner
from shardwise.backends.interface import NO_STATE, Capacity, Chunk, Segment
from shardwise.backends.model_runner import Logits
from shardwise.backends.sampling import Pick
from shardwise.tensors.dtypes import Array

_TOKENS = 1, 2, 3  # sums in no fixed order may change a router's choice for one token, but hardly for each
_TOLERANCE = 0.05


def replay_fault(runner: CudaRunner, capacity: Capacity) -> str | None:
    """In words. All ranks must call it, and only while the cache is empty."""

    def results(token: int, position: int) -> Array:
        segments = (Segment(1, NO_STATE, 0),)
        chunk = Chunk([token], position, [[0]] * len(capacity.groups), 1, position + 1, segments=segments)
        result = runner.run([chunk], picks=[Pick()])
        arrays = [*result.states, result.values] if isinstance(result, Logits) else result.arrays(slice(None), False)
        return np.concatenate([each.ravel() for each in arrays])

    graphs, runner.graphs = runner.graphs, None
    expected = [results(token, 0) for token in _TOKENS]
    runner.graphs = graphs
    for _ in range(2):  # unless it has been captured already, that happens now, at another token and position
        results(0, 1)
    error = min([_error(results(token, 0), own) for token, own in zip(_TOKENS, expected, strict=True)])
    return f"A replayed step of the model was off by {error:.0%}." if error > _TOLERANCE else None


def _error(ours: Array, expected: Array) -> float:
    is_compared = np.isfinite(expected)
    with np.errstate(all="ignore"):
        errors, sizes = np.abs(ours - expected)[is_compared], np.abs(expected[is_compared])
        return float(np.nan_to_num(errors.max() / sizes.max(), nan=1, posinf=1)) if errors.any() else 0
