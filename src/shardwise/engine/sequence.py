"""A request, as the scheduler keeps it."""

import numpy as np

from shardwise.engine.kv_cache.block_pool import EMPTY_PREFIX
from shardwise.protocol.messages import FinishReason, Request, Update
from shardwise.tensors.dtypes import Array


class Sequence:
    def __init__(self, request: Request, call: int) -> None:
        self.request, self.call = request, call
        self.tokens = request.prompt  # shared with the prompt's other samples until this one first runs
        scores_prompt = request.wants in ("logits", "states") or request.sampling.prompt_logprobs is not None
        self.next_output = 0 if scores_prompt else len(self.tokens) - 1  # the first position that needs logits
        self.opened = False
        self.unsent = Update(request.id)
        self.blocks: list[int] = []
        self.cached = 0  # how many tokens the blocks hold
        self.prefix = EMPTY_PREFIX  # the serial number of the last full one
        self.copied: int | None = None  # the block that has the start of its first chunk's
        self.awaits_guesses = False  # in this step; the draft may still fail to give any
        self.unanswered = 0  # its chunks that are on their way through the stages
        self.last_step = 0  # the number of the last one that it ran in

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

    def vectors(self, start: int, end: int) -> Array | None:
        embedded = self.request.embedded
        if embedded is None or embedded.vectors is None or start >= embedded.count:
            return None
        return np.pad(embedded.vectors[start:end], ((0, max(0, end - embedded.count)), (0, 0)))
