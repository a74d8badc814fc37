"""A prompt's images, as the decoder takes them from a vision tower."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwise.backends.interface import NO_TOKEN, Chunk
from shardwise.tensors.dtypes import Array


class ImageFeatures(NamedTuple):
    """One image's, which do not depend on the text around it."""

    vectors: Array  # float32 [tokens, width]: the embeddings, and beside them any deepstack features
    offsets: Array | None  # int32 [tokens, 3]: each token's rotary coordinates, less its position
    shift: int  # what it adds to the rotary positions of all later tokens


@dataclass(frozen=True, eq=False)
class Images:
    places: list[int]  # the positions of their tokens, ascending
    digests: list[int]  # for each of those, of its image's content; no token has such an id
    vectors: Array  # for each of those
    coordinates: Array | None  # int32 [prompt tokens, 3]
    shift: int  # of the tokens after the prompt
    runs: tuple[range, ...]  # of tokens that see each other both ways, and so must be computed together

    @staticmethod
    def of(
        images: Sequence[tuple[int, ImageFeatures]], places: list[int], length: int, runs: tuple[range, ...]
    ) -> "Images":
        """From each image's digest and features, in the order of the prompt."""
        coordinates, digests = np.arange(length, dtype=np.int32)[:, None].repeat(3, 1), list[int]()
        for digest, (vectors, offsets, shift) in images:
            own = places[len(digests) : len(digests) + len(vectors)]
            digests += [digest] * len(own)
            if offsets is not None:
                coordinates[own] += offsets
                coordinates[own[-1] + 1 :] += shift
        vectors, shift = np.concatenate([each.vectors for _, each in images]), sum(each.shift for _, each in images)
        return Images(places, digests, vectors, None if images[0][1].offsets is None else coordinates, shift, runs)

    def keyed(self, tokens: list[int], start: int) -> list[int]:
        """These tokens from `start` on, as the prefix cache knows them."""
        keys = list(tokens)
        for index in self._within(start, start + len(tokens)):
            keys[self.places[index] - start] = self.digests[index]
        return keys

    def run_across(self, end: int) -> range | None:
        """That which a chunk would cut if it ended here."""
        return next((run for run in self.runs if run.start < end < run.stop), None)

    def put_into(self, chunk: Chunk) -> Chunk:
        start, stop = chunk.start, chunk.start + len(chunk.tokens)
        chunk = chunk._replace(shift=self.shift)
        if self.coordinates is not None and start <= self.places[-1]:
            chunk = chunk._replace(coordinates=self.coordinates[start:stop])
        if not (own := self._within(start, stop)):
            return chunk
        rows, tokens = np.array(self.places[own.start : own.stop]) - start, np.array(chunk.tokens)
        vectors = np.zeros((len(tokens), self.vectors.shape[1]), np.float32)
        tokens[rows], vectors[rows] = NO_TOKEN, self.vectors[own.start : own.stop]
        runs = tuple((run.start, run.stop) for run in self.runs if start < run.stop <= stop)
        return chunk._replace(tokens=tokens.tolist(), vectors=vectors, images=runs)

    def _within(self, start: int, stop: int) -> range:
        return range(bisect_left(self.places, start), bisect_left(self.places, stop))
