"""Running token ids through a model on its ranks, in batches of like length, for one row of numbers each."""

import inspect
from collections.abc import Iterator, Sequence
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.autoshard.handle.handle import client_of
from shardwise.autoshard.protocol.messages import READS_ONLY_TOKENS
from shardwise.errors import ShardwiseError
from shardwise.frontend.pooling.inputs import Tokens
from shardwise.frontend.pooling.sentence_files import Pipeline

BATCH_TOKENS = 4096  # padding included; a longer input runs alone


class PoolingRunner:
    """Any thread may call it, and calls take turns batch by batch."""

    def __init__(self, model: Any, pipeline: Pipeline, sample: list[int]) -> None:
        """`sample` is a valid input."""
        self._model, self._pipeline, client = model, pipeline, client_of(model)
        self._parameters = inspect.signature(client.skeleton.forward).parameters
        self._padding = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.keywords: dict[str, Any] = {}
        if pipeline.output == "next_token" and "logits_to_keep" in self._parameters:
            self.keywords["logits_to_keep"] = 1
        is_causal = any(getattr(each, "is_causal", False) for each in client.skeleton.modules())
        if pipeline.output == "logits" and is_causal:  # it finds the end of each row by the padding's id
            self._may_pad, self._may_batch = (self._padding is not None,) * 2
        else:
            has_positions = pipeline.output != "next_token" or "position_ids" in self._parameters
            self._may_pad, self._may_batch = has_positions and self._ignores_padding(sample), True
        if pipeline.output == "states" and not client.session.platform.traces_modules:  # a trace multiplies every row
            self.keywords[READS_ONLY_TOKENS] = True

    def run(self, inputs: Sequence[Tokens], unpooled: Sequence[int] = (), cancelled: Event | None = None) -> Tensor:
        """float32 of the shape [inputs, width]. `unpooled` counts the first tokens of each that pooling leaves out."""
        lengths, parts, order = [len(each.ids) for each in inputs], list[Tensor](), list[int]()
        for batch in batches(lengths, self._may_pad, BATCH_TOKENS * self._may_batch):
            if cancelled and cancelled.is_set():
                raise ShardwiseError("The request was cancelled.")
            results = self._forward([inputs[index] for index in batch], self._padding or 0)
            parts.append(self._reduce(results, [(lengths[i], unpooled[i] if unpooled else 0) for i in batch]))
            order += batch
        rows: Tensor = self._pipeline.head(torch.cat(parts)[torch.tensor(order).argsort()])
        if not rows.isfinite().all():
            raise ShardwiseError('The model gave a result that is not finite. Try dtype="float32".')
        return rows

    def _forward(self, inputs: Sequence[Tokens], padding: int) -> Tensor:
        """A language model's rows are padded on the left, so that it needs logits for only the last position."""
        longest, is_left = max(len(each.ids) for each in inputs), self._pipeline.output == "next_token"
        ids, mask, types = np.zeros((3, len(inputs), longest), np.int64)
        ids[:] = padding
        for row, each in enumerate(inputs):
            place = slice(longest - len(each.ids), None) if is_left else slice(len(each.ids))
            ids[row, place], mask[row, place], types[row, place] = each.ids, 1, each.types or 0
        arrays = {"input_ids": ids, "attention_mask": mask}
        if types.any() and "token_type_ids" in self._parameters:
            arrays["token_type_ids"] = types
        if is_left and "position_ids" in self._parameters:
            arrays["position_ids"] = (mask.cumsum(1) - 1).clip(0)
        results: Tensor = self._model(**{name: torch.tensor(each) for name, each in arrays.items()}, **self.keywords)[0]
        return results

    def _reduce(self, results: Tensor, spans: list[tuple[int, int]]) -> Tensor:
        """`spans` has each row's length, and its first token to pool."""
        if self._pipeline.output == "states":
            rows = zip(results, spans, strict=True)
            return torch.stack([self._pipeline.pooling(row[:length], first) for row, (length, first) in rows])
        if self._pipeline.output == "logits":
            return results.to(torch.float32, copy=True)
        answers = results[:, -1, list(self._pipeline.answer_ids)].float()
        return answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)

    def _ignores_padding(self, sample: list[int]) -> bool:
        """Convolutions and Fourier layers don't, so there a result would depend on the rest of its batch."""
        inputs = [Tokens(sample[:1] + sample[-1:]), Tokens(sample)]
        spans = [(len(each.ids), 0) for each in inputs]
        first, second = (self._reduce(self._forward(inputs, padding), spans) for padding in (0, 3))
        return len(sample) > 2 and first.allclose(second, atol=1e-5)


def batches(lengths: list[int], may_pad: bool, tokens: int) -> Iterator[list[int]]:
    """Indices of inputs of like length, the longest first."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        if batch and ((len(batch) + 1) * longest > tokens or lengths[index] < (longest / 2 if may_pad else longest)):
            yield batch
            batch = []
        batch.append(index)
    yield batch
