"""A vision-language model whose text runs packed. Its requests with images keep a cache of their own."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Pick
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import Array


class WithImages(ModelRunner):
    """Neither runner may sample."""

    def __init__(self, packed: ModelRunner, own_cache: ModelRunner) -> None:
        self._packed, self._own_cache, self._with_images = packed, own_cache, set[int]()

    def open_request(self, request: int, prompt: list[int], inputs: Mapping[str, Array] | None) -> None:
        if inputs:
            self._with_images.add(request)
            self._own_cache.open_request(request, prompt, inputs)

    def close_request(self, request: int) -> None:
        self._with_images.discard(request)
        self._own_cache.close_request(request)

    def take_errors(self) -> Mapping[int, ShardwiseError]:
        return self._own_cache.take_errors()

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        results: list[Logits] = []
        for runner, has_images in ((self._packed, False), (self._own_cache, True)):
            if own := [chunk for chunk in chunks if (chunk.request in self._with_images) == has_images]:
                result = runner.run(own, capturing)
                assert isinstance(result, Logits)
                results.append(result)
        if len(results) == 1:
            return results[0]
        by_row = [chunk.request in self._with_images for chunk in chunks for _ in range(chunk.outputs)]
        places = np.argsort(np.argsort(by_row, kind="stable"))
        text, images = results
        states = [_stacked(*pair)[places] for pair in zip(text.states, images.states, strict=True)]
        return Logits(np.concatenate([text.values, images.values])[places], states)


def _stacked(text: Array, images: Array) -> Array:
    """Only text asks for states, and it has none of a vision tower's layers."""
    return np.concatenate([text, np.zeros((len(images), text.shape[1]), text.dtype)])
