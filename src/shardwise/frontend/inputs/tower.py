"""The caller's end of a vision tower, whose process starts at the first image."""

import copy
import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from shardwise.checkpoint.held_tower import HeldTower
from shardwise.checkpoint.wrapped import TowerSource
from shardwise.distributed.caller.local_pool import RankPool, Role
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import Closed, RankFailed, ShardwiseError
from shardwise.protocol.images import ImageFeatures
from shardwise.tensors.dtypes import Array

_KEPT_BYTES = 1 << 29  # of the latest images' features, since a chat sends its images again with every turn

Processed = tuple[list[int], Mapping[str, Array]]  # the ids and the other inputs of a prompt of one image


class _Process:
    def __init__(self, tower: TowerSource, setup: RankSetup) -> None:
        self.answers = queue.SimpleQueue[ImageFeatures | ShardwiseError]()
        self.has_ended = False
        self.pool = RankPool(Role("tower"), setup.grid, self)
        self.pool.send(0, setup)
        self.pool.send(0, tower)

    def on_message(self, rank: int, message: Any) -> None:
        self.answers.put(message)

    def on_end(self, error: ShardwiseError) -> None:
        self.has_ended = True
        if isinstance(error, RankFailed):  # it is none of the model's ranks, which go on
            error = ShardwiseError(f"The vision tower's process {str(error).removeprefix('Rank 0 ')}")
        self.answers.put(copy.copy(error))

    def timeout(self, replica: range) -> None:
        """It shows no progress within an image, and a large one takes minutes on a CPU."""


class TowerClient:
    """Threads take turns, image by image. If the process fails, the next image starts another."""

    def __init__(self, tower: HeldTower, setup: RankSetup) -> None:
        self._tower, self._setup = tower, setup
        self._process: _Process | None = None
        self._kept: OrderedDict[int, ImageFeatures] = OrderedDict()  # by digest, oldest first
        self._turn, self._keeping = threading.Lock(), threading.Lock()
        self._is_closed = False

    def features(self, digest: int, process: Callable[[], Processed]) -> ImageFeatures:
        if found := self._recall(digest):
            return found
        with self._turn:
            found = self._recall(digest) or self._encode(process())
            with self._keeping:
                self._kept[digest] = found
                while sum(each.vectors.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                    self._kept.popitem(last=False)
        return found

    def close(self) -> None:
        self._is_closed = True
        self._kept = OrderedDict()
        if self._process:
            self._process.pool.close()

    def _recall(self, digest: int) -> ImageFeatures | None:
        with self._keeping:
            if found := (kept := self._kept).get(digest):
                kept.move_to_end(digest)
            return found

    def _encode(self, processed: Processed) -> ImageFeatures:
        if not self._is_closed and (self._process is None or self._process.has_ended):
            self._process = _Process(self._tower.source, self._setup)
        if self._is_closed or self._process is None:  # perhaps only while it started
            self.close()
            raise Closed("The model is closed.")
        self._process.pool.send(0, processed)
        if isinstance(answer := self._process.answers.get(), ShardwiseError):
            raise answer
        return answer
