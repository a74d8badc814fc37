"""What a request returns, and making it from the ranks' updates."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shardwise.engine.messages import FinishReason, Logprobs, Request, Update
from shardwise.engine.text import Detokenizer, StopFinder


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample for one prompt: the new tokens only. In a stream, a piece of one."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None in all but a stream's last piece
    prompt_index: int
    index: int
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[Logprobs] | None
    prompt_logprobs: list[Logprobs | None] | None  # None for the first token
    drafted: int = 0  # tokens that a draft guessed
    accepted: int = 0  # those of them that the model would have chosen too


def join(pieces: Sequence[Completion]) -> Completion:
    first = pieces[0]
    return replace(
        first,
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        finish_reason=pieces[-1].finish_reason,
        logprobs=first.logprobs and [entry for piece in pieces for entry in piece.logprobs or ()],
        drafted=sum(piece.drafted for piece in pieces),
        accepted=sum(piece.accepted for piece in pieces),
    )


@dataclass
class Assembler:
    """Runs in the caller. The ranks don't wait for it, so it drops what they made after a stop string."""

    request: Request
    prompt_index: int
    stops: Sequence[str]
    decode: Callable[[list[int]], str]
    _generated: int = 0
    _prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])

    @property
    def prompt_ids(self) -> list[int]:
        """Embeddings have none."""
        return [] if self.request.embedded else self.request.prompt

    @property
    def keys(self) -> list[tuple[int, int]]:
        """The prompt index and the index of what it yields."""
        return [(self.prompt_index, self.request.index)]

    def fork(self, index: int) -> "Assembler":
        """A copy that can go on with other tokens."""
        shared = {id(each): each for each in (self.request, self.stops, self.decode)}
        forked = copy.deepcopy(self, shared)
        forked.request = replace(self.request, index=index)
        return forked

    def add(self, update: Update) -> Completion | None:
        self._prompt_logprobs += update.prompt_logprobs
        if not update.token_ids:
            return None
        sampling, is_first = self.request.sampling, not self._generated
        if is_first:
            self._text, self._finder = Detokenizer(self.decode, self.prompt_ids), StopFinder(self.stops)
        self._generated += len(update.token_ids)
        last = update.finish_reason is not None
        shown = update.token_ids[:-1] if update.finish_reason == "stop" else update.token_ids
        text = self._finder.add(self._text.add(shown, last), last, active=self._generated > sampling.min_tokens)
        has_prompt_logprobs = is_first and sampling.prompt_logprobs is not None
        return Completion(
            text=text,
            token_ids=update.token_ids,
            finish_reason="stop" if self._finder.found else update.finish_reason,
            prompt_index=self.prompt_index,
            index=self.request.index,
            prompt_token_ids=self.prompt_ids,
            logprobs=None if sampling.logprobs is None else update.logprobs,
            prompt_logprobs=self._prompt_logprobs if has_prompt_logprobs else None,
            drafted=update.drafted,
            accepted=update.accepted,
        )
