"""The model's table of embeddings, which stays on the ranks."""

from functools import cached_property

import numpy as np
import torch

from shardwise.errors import InvalidArgument
from shardwise.frontend.inputs.embedding_table import embedding_table
from shardwise.frontend.llm_engine import LLMEngine
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.dtypes import convert
from shardwise.tensors.sources import TensorSource


class RemoteEmbedding(torch.nn.Module):
    """Fetches only the rows that it is asked for."""

    def __init__(self, engine: LLMEngine) -> None:
        super().__init__()
        job: DecoderJob = engine.job
        self._engine, self._job = engine, job
        self.num_embeddings, self.embedding_dim = job.spec.vocabulary, job.spec.embedding_width

    @cached_property
    def _table(self) -> TensorSource:
        return embedding_table(self._engine.client.ask, self._job)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        distinct, places = ids.cpu().unique(return_inverse=True)
        wanted, dtype = distinct.tolist(), getattr(torch, self._job.dtype)
        if outside := [each for each in wanted if type(each) is not int or not 0 <= each < self.num_embeddings]:
            raise InvalidArgument(f"{outside[0]} is no id of the vocabulary of {self.num_embeddings}.")
        rows = np.empty((len(wanted), self.embedding_dim), np.float32)
        for row, token in zip(rows, wanted, strict=True):
            row[:] = convert(self._table.read([(range(token, token + 1),), (range(self.embedding_dim),)]), "float32")[0]
        scale = torch.tensor(self._job.spec.embedding_scale, dtype=dtype)  # rounded, as on the ranks
        return (torch.from_numpy(rows) * scale)[places].to(ids.device, dtype)
