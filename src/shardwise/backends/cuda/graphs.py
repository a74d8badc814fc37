"""Capturing launches once, to replay them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]


class Graphs:
    """They share their working memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            results = work()

        def replay() -> Result:
            graph.replay()
            return results

        return replay
