"""The rows of a padded batch, as requests for logits."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardwise.errors import InvalidArgument
from shardwise.frontend import calls
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.inputs.prompts import Encoded, PromptReader
from shardwise.protocol.messages import Request, SamplingMetadata
from shardwise.tensors.dtypes import Array


class Row(NamedTuple):
    prompt: Encoded
    columns: slice  # those that are not padding


@dataclass(frozen=True)
class RemoteDecoder:
    client: EngineClient
    prompts: PromptReader

    def read(self, inputs: Any, mask: torch.Tensor | None, are_ids: bool) -> list[Row]:
        name, shape = ("input_ids", "[rows, tokens]") if are_ids else ("inputs_embeds", "[rows, tokens, width]")
        is_tensor = isinstance(inputs, torch.Tensor)
        if not is_tensor or inputs.ndim != (2 if are_ids else 3) or inputs.is_floating_point() == are_ids:
            found = f"{inputs.dtype} {list(inputs.shape)}" if is_tensor else type(inputs).__name__
            raise InvalidArgument(f"{name} must be a tensor of {'ids' if are_ids else 'floats'}, {shape}, not {found}.")
        mask = torch.ones(inputs.shape[:2]) if mask is None else torch.as_tensor(mask)
        if mask.shape != inputs.shape[:2]:
            raise InvalidArgument(f"attention_mask must have shape {list(inputs.shape[:2])}, not {list(mask.shape)}.")
        if ((mask != 0) & (mask != 1)).any():  # an additive mask means the opposite by 0
            raise InvalidArgument("attention_mask must hold only 1 for tokens and 0 for padding.")
        rows = []
        for index, (values, row_mask) in enumerate(zip(inputs, mask, strict=True)):
            kept = row_mask.nonzero()[:, 0].tolist()
            columns = slice(kept[0], kept[-1] + 1) if kept else slice(0, 0)
            if len(kept) != columns.stop - columns.start:
                raise InvalidArgument(f"attention_mask has a gap in row {index}. Only padding can be masked.")
            rows.append(Row(self.prompts.read_prompt(values[columns], f"Row {index} of {name}", 0), columns))
        return rows

    def logits(self, rows: list[Row], width: int) -> torch.Tensor:
        """[rows, width, vocabulary], and zero at the padding."""
        logits = torch.zeros(len(rows), width, self.prompts.vocabulary, dtype=torch.float32)
        for index, row in enumerate(rows):
            request = self._request(row.prompt, wants="logits")
            logits[index, row.columns] = torch.from_numpy(calls.fetch_arrays(self.client, request)[-1])
        return logits

    def next_logits(self, prompts: list[Encoded]) -> list[Array]:
        """Equal prompts, as beams are at first, run once."""
        keys = [(each.embedded and each.embedded.digest, *each.ids) for each in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        requests = [self._request(each, wants="next_logits", is_continued=True) for each in distinct.values()]
        by_key = dict(zip(distinct, calls.fetch_next_logits(self.client, requests), strict=True))
        return [by_key[key] for key in keys]

    def _request(self, prompt: Encoded, **fields: Any) -> Request:
        return Request(self.client.new_id(), prompt.ids, SamplingMetadata(), embedded=prompt.embedded, **fields)


class Generation:
    """One call of `generate`. Each step names whole rows, so the ranks' cache needs no reordering for beams."""

    def __init__(self, decoder: RemoteDecoder, final_ids: Collection[int]) -> None:
        """A row that has generated one of `final_ids` is no longer computed."""
        self._decoder, self._final_ids = decoder, frozenset(final_ids)
        self._rows: list[Row] = []
        self._start = 0  # the first column of new tokens

    def step(self, ids: torch.Tensor, embeddings: torch.Tensor | None, mask: torch.Tensor | None) -> torch.Tensor:
        """[rows, 1, vocabulary]"""
        if not self._rows:
            given = ids if embeddings is None else embeddings
            self._rows, self._start = self._decoder.read(given, mask, embeddings is None), ids.shape[1]
            if any(row.columns.stop != given.shape[1] for row in self._rows):
                raise InvalidArgument('attention_mask shows padding on the right. Pad with padding_side="left".')
        going_on, reader = dict[int, Encoded](), self._decoder.prompts
        for index, (row, new) in enumerate(zip(self._rows, ids[:, self._start :].tolist(), strict=True)):
            if self._final_ids.isdisjoint(new):
                reader.check_length(len(row.prompt.ids) + len(new), f"Row {index}", 0)
                checked = reader.read(new, f"Row {index}", 0) if new else []
                going_on[index] = replace(row.prompt, ids=row.prompt.ids + checked)
        logits = torch.zeros(len(ids), 1, reader.vocabulary, dtype=torch.float32)
        for index, found in zip(going_on, self._decoder.next_logits(list(going_on.values())), strict=True):
            logits[index, 0] = torch.from_numpy(found)
        return logits
