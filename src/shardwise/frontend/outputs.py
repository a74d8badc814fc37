"""What a request returns, and making it from the ranks' updates."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shardwise.frontend.chat.parser import Delta
from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.chat.tools import ToolCall
from shardwise.frontend.detokenizer import Detokenizer, StopFinder
from shardwise.protocol.messages import FinishReason, Logprobs, Request, Update

if TYPE_CHECKING:
    from shardwise.frontend.inputs.image_prompts import ImagePrompt


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What was generated for one prompt. In a stream, it holds only what is new since the piece before.

    Attributes:
        text: The new text, without special tokens or a stop string. Of a chat, only the answer.
        token_ids: The new tokens, up to and including the one that stopped generation.
        finish_reason: "stop", or "length" at `max_tokens` or the end of the context. None in all but the last piece
            of a stream.
        prompt_index: Which of the call's prompts it belongs to.
        index: Which of that prompt's `n` completions it is.
        prompt_token_ids: The prompt's tokens. Empty for a prompt of embeddings.
        logprobs: If asked for, a dict for each new token, from token id to log-probability. The chosen token is first.
        prompt_logprobs: The same for the prompt, with None for its first token. A stream has it in its first piece.
        drafted: How many draft tokens speculative decoding proposed.
        accepted: How many of those the model accepted.
        reasoning: What a reasoning model wrote before its answer in a chat, or None.
        reasoning_tokens: How many of `token_ids` the reasoning took, with its markers.
        tool_calls: The tool calls in a chat's reply, in OpenAI's form, but with `arguments` as a dict.
        stop_string: The stop string that ended the text, or None.
        cached_tokens: How many of the prompt's tokens came from the prefix cache. Every piece of a stream has it.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    prompt_index: int
    index: int
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[Logprobs] | None
    prompt_logprobs: list[Logprobs | None] | None
    drafted: int = 0
    accepted: int = 0
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None
    cached_tokens: int = field(default=0, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, with any reasoning and tool calls, to append to the chat."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: each for name, each in extras.items() if each}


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
        reasoning="".join(piece.reasoning or "" for piece in pieces) or None,
        reasoning_tokens=sum(piece.reasoning_tokens for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        stop_string=pieces[-1].stop_string,
    )


@dataclass
class OutputProcessor:
    """Runs in the caller. The ranks don't wait for it, so it drops what they made after a stop string."""

    request: Request
    prompt_index: int
    stops: Sequence[str]
    decode: Callable[[list[int]], str]
    special: Mapping[int, str] = field(default_factory=dict)  # as Detokenizer takes them
    reply: ReplyPlan | None = None  # for a chat
    images: "ImagePrompt | None" = None  # which join the request once the tower has seen them
    cached_tokens: int = 0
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

    def fork(self, index: int) -> "OutputProcessor":
        """A copy that can go on with other tokens."""
        shared = {
            id(each): each for each in (self.request, self.stops, self.decode, self.special, self.reply, self.images)
        }
        forked = copy.deepcopy(self, shared)
        forked.request = replace(self.request, index=index)
        return forked

    def add(self, update: Update) -> Completion | None:
        self._prompt_logprobs += update.prompt_logprobs
        self.cached_tokens = self.cached_tokens or update.cached_tokens
        if not update.token_ids:
            return None
        sampling, is_first = self.request.sampling, not self._generated
        if is_first:
            self._begin()
        self._generated += len(update.token_ids)
        last = update.finish_reason is not None
        shown = update.token_ids[:-1] if update.finish_reason == "stop" else update.token_ids
        may_stop = self._generated > sampling.min_tokens
        text = self._finder.add(new := self._text.add(shown, last), last, may_stop)
        reason = "stop" if self._finder.found else update.finish_reason
        delta = self._parser.add(text, reason) if self._parser else Delta(content=text)
        reasoning_tokens = self._counter.add(update.token_ids, new, delta, self._text_of) if self._counter else 0
        if self._answer_finder:
            delta.content = self._answer_finder.add(delta.content, reason is not None, may_stop)
            reason = "stop" if self._answer_finder.found else reason
        has_prompt_logprobs = is_first and sampling.prompt_logprobs is not None
        if has_prompt_logprobs and self.images:
            self._prompt_logprobs = self.images.with_gaps(self._prompt_logprobs)
        return Completion(
            text=delta.content,
            token_ids=update.token_ids,
            finish_reason=reason,
            prompt_index=self.prompt_index,
            index=self.request.index,
            prompt_token_ids=self.prompt_ids,
            logprobs=None if sampling.logprobs is None else update.logprobs,
            prompt_logprobs=self._prompt_logprobs if has_prompt_logprobs else None,
            drafted=update.drafted,
            accepted=update.accepted,
            reasoning=delta.reasoning or None,
            reasoning_tokens=reasoning_tokens,
            tool_calls=delta.calls,
            stop_string=self._finder.found or (self._answer_finder.found if self._answer_finder else None),
            cached_tokens=self.cached_tokens,
        )

    def _text_of(self, tokens: list[int]) -> str:
        return Detokenizer(self.decode, [], self.special).add(tokens, last=True)

    def _begin(self) -> None:
        grammar, reply = self.request.sampling.grammar, self.reply
        is_bound = grammar is not None and grammar.opening is None
        # A reply is a text of its own, so SentencePiece's space before a first word is no part of it.
        is_new_text = reply is not None and not reply.is_continued and not is_bound
        is_new_text |= self.request.sampling.decoder_start is not None
        self._text = Detokenizer(self.decode, [] if is_new_text else self.prompt_ids, self.special)
        self._parser, of_answer = reply and reply.new_parser(is_bound), reply.answer_stops(self.stops) if reply else []
        self._counter = reply and reply.new_counter()
        self._finder = StopFinder([each for each in self.stops if each not in of_answer])
        self._answer_finder = StopFinder(of_answer) if of_answer else None
