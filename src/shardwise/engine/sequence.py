"""A request, as the scheduler keeps it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardwise.backends.interface import FREED
from shardwise.engine.kv_cache.block_pool import EMPTY_PREFIX, Prefix
from shardwise.protocol.messages import FinishReason, Request, Update
from shardwise.tensors.dtypes import Array


class Sequence:
    def __init__(self, request: Request, call: int) -> None:
        self.request, self.call, self.adapter = request, call, request.adapter
        self.tokens = request.prompt  # shared with the prompt's other samples until this one first runs
        scores_prompt = request.wants in ("logits", "states") or request.sampling.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else len(self.tokens) - 1  # the first position that needs logits
        self.opened = False
        self.unsent = Update(request.id)
        self.cached = 0  # how many of its tokens are in the KV cache
        self.awaits_draft = False  # in this step; the drafter may still fail to give any tokens
        self.unanswered = 0  # its chunks that are on their way through the stages
        self.last_step = 0  # the number of the last one that it ran in
        # The KV cache manager keeps these.
        self.tables: list[list[int]] = []  # of blocks, by group of layers
        self.slots = 0  # the positions that every table covers
        self.root = EMPTY_PREFIX  # the serial number of the empty prefix
        self.prefixes: list[Prefix] = []  # one for each full block
        self.copies: tuple[tuple[int, int], ...] = ()  # for its first chunk

    @property
    def has_own_cache(self) -> bool:
        """As with images on transformers' code. Its blocks then only count memory."""
        return bool(self.request.inputs)

    @property
    def blocks(self) -> int:
        return sum(len(table) - table.count(FREED) for table in self.tables)

    @property
    def awaits_token(self) -> bool:
        return self.cached == len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def finish_reason(self) -> FinishReason | None:
        sampling, generated = self.request.sampling, self.generated
        if self.request.wants != "tokens":
            return "length" if self.cached == len(self.tokens) and not self.unanswered else None
        if generated and self.tokens[-1] in sampling.stop_ids:
            return "stop"
        return "length" if generated == sampling.max_tokens else None

    def report(self, result: Update) -> list[Update]:
        """Adds a step's result to what is unsent, and returns what the caller should hear now."""
        update, is_incremental = self.unsent, self.request.incremental
        update.extend(result)
        update.finish_reason = self.finish_reason()
        is_bulky = update.arrays or update.logprobs or update.prompt_logprobs  # these pile up in the caller
        is_awaited = update.token_ids and (is_incremental or self.generated == 1)
        if not (update.finish_reason or update.error or is_bulky or is_awaited):
            return []
        self.unsent = Update(result.id)
        is_divided = is_incremental and (update.drafted or len(update.token_ids) > 1)
        return list(_token_by_token(update)) if is_divided else [update]

    @property
    def longest_run(self) -> int:
        """Of tokens that must be computed in one step."""
        return max(map(len, self.request.images.runs), default=0) if self.request.images else 0

    def keys(self, start: int, stop: int) -> list[int]:
        """What the prefix cache knows these tokens by. An image's all have the same id, so it is their content."""
        tokens, images = self.tokens[start:stop], self.request.images
        return images.keyed(tokens, start) if images else tokens

    @property
    def all_keys(self) -> list[int]:
        """Not a copy, since they are looked up at every step for as long as it waits for room."""
        return self.keys(0, len(self.tokens)) if self.request.images else self.tokens

    def chunk_end(self, end: int) -> int:
        """The nearest that cuts no image whose tokens see each other. It is later only if the image comes next."""
        if not (run := self.request.images and self.request.images.run_across(end)):
            return end
        return run.start if run.start > self.cached else run.stop

    @property
    def least_end(self) -> int:
        """Of its next chunk."""
        return self.chunk_end(self.cached + 1)

    def outputs_end(self, outputs: int) -> int:
        """How far a chunk may go with so many rows of logits. Within a two-way image, too many would be needed."""
        for run in self.request.images.runs if self.request.images else ():
            if self.next_output < run.start:
                return min(self.next_output + outputs, run.start)
            self.next_output = max(self.next_output, run.stop - 1)
        return self.next_output + outputs

    def vectors(self, start: int, end: int) -> Array | None:
        embedded = self.request.embedded
        if embedded is None or embedded.vectors is None or start >= embedded.count:
            return None
        return np.pad(embedded.vectors[start:end], ((0, max(0, end - embedded.count)), (0, 0)))


def _token_by_token(update: Update) -> Iterator[Update]:
    """So that the caller can drop exactly the tokens that follow a stop string."""
    error_follows = bool(update.error and update.drafted)  # the tokens are good, and the caller reads none beside it
    earlier = max(0, len(update.token_ids) - (not error_follows))
    for index, token in enumerate(update.token_ids[:earlier]):
        is_accepted = int(index < update.accepted)
        logprobs, cached = update.logprobs[index : index + 1], update.cached_tokens
        yield Update(update.id, [token], logprobs, drafted=is_accepted, accepted=is_accepted, cached_tokens=cached)
    counted = min(earlier, update.accepted)
    yield replace(
        update,
        token_ids=update.token_ids[earlier:],
        logprobs=update.logprobs[earlier:],
        drafted=update.drafted - counted,
        accepted=update.accepted - counted,
    )
