"""/v1/completions."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from shardwise.frontend.outputs import Completion
from shardwise.protocol.messages import Logprobs
from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.choices import ChoicesWriter
from shardwise.server.generation import Generation, finite
from shardwise.server.generator import Generator
from shardwise.server.infill import Infill
from shardwise.server.schemas import CompletionRequest, listed


def read_completion(request: CompletionRequest, generator: Generator, model: str) -> Generation:
    if request.best_of not in (None, request.n):
        raise ApiError(400, "best_of is not supported.", "best_of", "unsupported_parameter")
    params = request.sampling(
        max_tokens=None if request.max_tokens < 0 else max(1, request.max_tokens),  # with 0, that token is dropped
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    given = listed(request.prompt)
    if request.suffix:
        if request.echo:
            raise ApiError(400, "suffix cannot be used with echo.", "suffix")
        infill = Infill.of(generator.added_ids)
        params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *infill.stop_ids])
    prompts, tokens = [], 0
    for index, each in enumerate(given):
        text, name = infill.prompt(each, request.suffix) if request.suffix else each, f"prompt {index}"
        prompts.append(generator.read_prompt(text, name if given[1:] else "prompt", request.add_special_tokens))
        if (tokens := tokens + len(prompts[-1].ids)) > limits.PROMPT_TOKENS:
            raise ApiError(
                400, f"The prompts are over the limit of {limits.PROMPT_TOKENS:,} tokens together.", "prompt"
            )
    if request.echo and (echoed := request.n * tokens) > limits.ECHOED_TOKENS:
        raise ApiError(400, f"echo would return {echoed:,} tokens, and the limit is {limits.ECHOED_TOKENS:,}.", "echo")
    writer = ChoicesWriter(
        request,
        model,
        lambda first: _Writer(generator, request, given[first.prompt_index]),
        counts_tokens=request.max_tokens != 0,
    )
    return Generation(prompts, params, writer, request.stream)


class _Writer:
    def __init__(self, generator: Generator, request: CompletionRequest, prompt: str | list[int]) -> None:
        self._generator, self._request, self._echoes = generator, request, request.echo
        is_needed = request.echo or request.logprobs is not None
        self._prompt = prompt if isinstance(prompt, str) else generator.decode(prompt) if is_needed else ""
        self._offset = len(self._prompt)  # of the next token's text

    def write(self, piece: Completion) -> dict[str, Any] | None:
        if not self._request.max_tokens:
            piece = replace(piece, text="", token_ids=[], logprobs=[], finish_reason="length")
        echoes, self._echoes = self._echoes, False
        text, logprobs = self._prompt * echoes + piece.text, None
        if self._request.logprobs is not None:
            # The token that stopped it is listed too: evaluation harnesses drop the last entry.
            entries = [*(piece.prompt_logprobs or ()), *(piece.logprobs or ())]
            logprobs = self._logprobs(piece.prompt_token_ids * echoes, piece.token_ids, entries)
        if text or logprobs or piece.finish_reason:
            return {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return None

    def _logprobs(self, echoed: list[int], new: list[int], entries: list[Logprobs | None]) -> dict[str, Any]:
        generator, tokens = self._generator, echoed + new
        sizes = list(map(generator.characters_of, tokens))
        *offsets, self._offset = accumulate(sizes, initial=self._offset - sum(sizes[: len(echoed)]))
        return {
            "tokens": [generator.text_of(token) for token in tokens],
            "token_logprobs": [entry and finite(entry[token]) for token, entry in zip(tokens, entries, strict=True)],
            # Of tokens with the same text, the likeliest counts.
            "top_logprobs": [
                entry
                and {generator.text_of(each): finite(entry[each]) for each in sorted(entry, key=entry.__getitem__)}
                for entry in entries
            ],
            "text_offset": [max(0, each) for each in offsets],
        }
