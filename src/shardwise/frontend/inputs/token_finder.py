"""Finding the tokens of a prompt that is given as their embeddings. Per-layer embeddings are looked up by id."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwise.errors import InvalidArgument
from shardwise.frontend.inputs.embedding_table import embedding_table
from shardwise.models.weight_reader import Ask
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import read_in_pieces, whole


@dataclass(frozen=True)
class TokenFinder:
    """As in transformers, each vector must be the embedding of exactly one token."""

    job: DecoderJob
    ask: Ask

    def ids_of(self, vectors: Array, name: str) -> list[int]:
        ids = [self._ids.get(key, -1) for key in self._keys(vectors)]
        if -1 in ids:
            raise InvalidArgument(
                f"{name} has a vector at position {ids.index(-1)} that is not the embedding of exactly one token. "
                "A model with per-layer embeddings needs to know its tokens. Give text or ids."
            )
        return ids

    @cached_property
    def _ids(self) -> dict[int, int]:
        job, table = self.job, embedding_table(self.ask, self.job)
        ids, scale = dict[int, int](), self._rounded(np.array([job.spec.embedding_scale], np.float32))
        pieces = read_in_pieces(table, whole(table.shape))
        keys = (key for piece in pieces for key in self._keys(convert(piece, "float32") * scale))
        for token, key in enumerate(keys):
            ids[key] = -1 if key in ids else token
        return ids

    def _keys(self, vectors: Array) -> list[int]:
        return [hash(row.tobytes()) for row in self._rounded(vectors)]

    def _rounded(self, values: Array) -> Array:
        return convert(convert(values, self.job.dtype), "float32")
