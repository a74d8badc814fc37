"""Text generation on several ranks, from one call."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, overload

from shardwise.checkpoint.digests import kept
from shardwise.config import LLMArguments, Options
from shardwise.declarations import method_takes
from shardwise.distributed.caller.local_pool import Rank, ranks_of
from shardwise.errors import InvalidArgument, check_keywords
from shardwise.frontend import async_calls, calls
from shardwise.frontend.beam_search import BeamSearch
from shardwise.frontend.cache_files import CacheFiles
from shardwise.frontend.chat.constraints import ReplyGrammar
from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.chat.tools import read_tools
from shardwise.frontend.engine_launcher import compile_ahead, launch
from shardwise.frontend.grammar_reader import GrammarReader
from shardwise.frontend.inputs.prompts import Encoded, is_chat, list_prompts, name_of
from shardwise.frontend.outputs import Completion, OutputProcessor
from shardwise.frontend.sampling_params import SamplingParams, params_for_each
from shardwise.frontend.save import save_from_ranks
from shardwise.frontend.unused_ids import tokenless_ids
from shardwise.protocol.messages import Grammar, Request, SamplingMetadata, Tokenless
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    import torch
    import transformers

Prompt: TypeAlias = "str | Sequence[int] | torch.Tensor | Array | Mapping[str, Any]"  # the last three: embeddings
Chat = Sequence[Mapping[str, Any]]
Tool = Mapping[str, Any] | Callable[..., Any]  # a schema, or a function with type hints and a docstring
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]


class LLM:
    """A language model that generates text, sharded over one or more devices.

    It starts its own processes, so no launcher and no `if __name__ == "__main__"` are needed. Any thread may call it,
    and calls that overlap are batched together.

    Example:
        ```python
        with shardwise.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tp=2) as llm:
            print(llm.generate("The capital of France is", max_tokens=16)[0].text)
        ```
    """

    @method_takes(LLMArguments)
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Downloads the model if needed, starts the ranks, and returns when they have loaded their shards."""
        launched = launch(model, Options(**options))
        self._client, self._running = launched.client, launched.running
        self._prompts, self._defaults = launched.prompts, launched.defaults
        self._job, self._files, self._origin = launched.job, launched.files, launched.origin
        send = self._client.tell_replicas
        self._grammars = GrammarReader(self._prompts.require_tokenizer, self._prompts.vocabulary, send)
        self._close = weakref.finalize(self, self._client.pool.close)
        if options.get("warmup"):
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self.warmup()
                on_failure.pop_all()

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._prompts.tokenizer

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._prompts.context

    @property
    def ranks(self) -> list[Rank]:
        return ranks_of(self._client.pool.pids, self._client.ready, self._running.devices, self._running.hosts)

    def generate(
        self,
        prompts: "Prompt | Sequence[Prompt]",
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Returns `n` completions for each prompt, in order. Keywords are those of SamplingParams."""
        listed = list_prompts(prompts)
        params = params_for_each(len(listed), sampling_params, options)
        ids = [self._prompts.read_prompt(each, name_of("prompt", i, listed)) for i, each in enumerate(listed)]
        return calls.complete(self._client, self._prepare(ids, params, streaming=False))

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        **options: Any,
    ) -> Any:
        """Returns the reply to one chat as a Completion. Several chats, or `n` above 1, give a list."""
        several = isinstance(messages, list | tuple) and bool(messages) and not is_chat(messages)
        chats = list(messages) if several else [messages]
        params = params_for_each(len(chats), sampling_params, options)
        of_chat = ChatOptions(chat_template, chat_template_kwargs, read_tools(tools, tool_choice))
        ids = [self._prompts.read_chat(each, name_of("chat", i, chats), of_chat) for i, each in enumerate(chats)]
        replies = calls.complete(self._client, self._prepare(ids, params, streaming=False))
        return replies if several or len(replies) > 1 else replies[0]

    def stream(
        self,
        prompt: "Prompt | Chat",
        sampling_params: SamplingParams | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        **options: Any,
    ) -> calls.Stream:
        """Yields a Completion for each new token of a prompt or a chat, holding only what is new."""
        of_chat = ChatOptions(chat_template, chat_template_kwargs, read_tools(tools, tool_choice))
        assemblers = self._read([prompt], sampling_params, of_chat, options, streaming=True)
        return calls.Stream(self._client, assemblers, owner=self)

    async def agenerate(
        self,
        prompts: "Prompt | Chat | Sequence[Prompt | Chat]",
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        **options: Any,
    ) -> list[Completion]:
        """`generate` for asyncio, which takes chats too. Cancelling its task cancels the requests."""
        listed = [prompts] if is_chat(prompts) else list_prompts(prompts)
        of_chat = ChatOptions(chat_template, chat_template_kwargs, read_tools(tools, tool_choice))
        read = partial(self._read, listed, sampling_params, of_chat, options)
        return await async_calls.complete(self._client, await asyncio.to_thread(read, streaming=False))

    def astream(
        self,
        prompt: "Prompt | Chat",
        sampling_params: SamplingParams | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        **options: Any,
    ) -> async_calls.AsyncStream:
        """`stream` for `async for`."""
        of_chat = ChatOptions(chat_template, chat_template_kwargs, read_tools(tools, tool_choice))
        assemblers = self._read([prompt], sampling_params, of_chat, options, streaming=True)
        return async_calls.AsyncStream(self._client, assemblers, owner=self)

    def logits(self, prompt: Prompt) -> "torch.Tensor":
        """The logits after each token of one prompt: float32, [tokens, vocabulary]."""
        import torch

        return torch.from_numpy(self._forward(prompt, "logits")[-1])

    def as_transformers(self) -> "transformers.PreTrainedModel":
        """A model with transformers' own `generate`, which runs here while the ranks compute the logits."""
        from shardwise.frontend.as_transformers.embedding import RemoteEmbedding
        from shardwise.frontend.as_transformers.model import transformers_model
        from shardwise.frontend.as_transformers.rows import RemoteDecoder

        self._require_fast_decoder("as_transformers()")
        client, job, files = self._client, self._job, self._files
        decoder, embedding = RemoteDecoder(client, self._prompts), RemoteEmbedding(client, job, owner=self)
        return transformers_model(files.config, files.generation, decoder, embedding, job.dtype, self.save)

    @overload
    def export_cache(self, prompt: str | Sequence[int] | Chat, path: None = None, **template: Any) -> bytes: ...

    @overload
    def export_cache(
        self, prompt: str | Sequence[int] | Chat, path: str | os.PathLike[str], **template: Any
    ) -> None: ...

    def export_cache(
        self, prompt: str | Sequence[int] | Chat, path: str | os.PathLike[str] | None = None, **template: Any
    ) -> bytes | None:
        """Writes a prompt's cache to a file, or else returns it. A chat takes the template's keywords, as in `chat`."""
        self._require_fast_decoder("export_cache")
        check_keywords(template, ("chat_template", "chat_template_kwargs", "tools", "tool_choice"))
        tools = read_tools(template.get("tools"), template.get("tool_choice", "auto"))
        of_chat = ChatOptions(template.get("chat_template"), template.get("chat_template_kwargs"), tools)
        read = self._prompts.read_any(prompt, "The prompt", of_chat)
        if read.embedded:
            raise InvalidArgument("export_cache needs a prompt of text or ids, not of embeddings.")
        if path is None:
            return self._caches.export_to_bytes(read.ids)
        self._caches.export_to_file(read.ids, path)
        return None

    def import_cache(self, source: bytes | str | os.PathLike[str]) -> list[int]:
        """Takes in what `export_cache` gave, and returns its prompt's ids. Prompts that start with those reuse it."""
        self._require_fast_decoder("import_cache")
        return self._caches.import_from(source)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights that the ranks hold, the config and the tokenizer. It replaces only a former save."""
        save_from_ranks(self._client, self._job, self._files, folder)

    def warmup(self) -> None:
        """On XLA devices, compiles the programs for all the buckets now, so that no request waits for one."""
        self._client.check_open()
        if self._running.backend == "xla":
            compile_ahead(self._client)

    def close(self) -> None:
        """Ends the ranks and any open streams. Dropping the last reference does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _caches(self) -> CacheFiles:
        return CacheFiles(self._client, self._job, self._prompts, partial(kept, self._origin))

    @cached_property
    def _tokenless(self) -> Array:
        """Listing a tokenizer takes a moment, so the ranks hear of these only when they first sample."""
        ids = tokenless_ids(self.tokenizer, self._prompts.vocabulary, self._defaults.eos_ids)
        if len(ids):
            self._client.tell_replicas(Tokenless(ids))
        return ids

    def _check_caller(self) -> None:
        if self._running.check_caller:
            self._running.check_caller()

    def _forward(self, prompt: Prompt, wants: Literal["logits", "states"]) -> list[Array]:
        self._check_caller()
        read = self._prompts.read_prompt(prompt, "The prompt", new_tokens=0)
        request = Request(self._client.new_id(), read.ids, SamplingMetadata(), wants=wants, embedded=read.embedded)
        return calls.fetch_arrays(self._client, request)

    def _require_fast_decoder(self, purpose: str) -> None:
        if not self._prompts.embedding_width:
            raise InvalidArgument(
                f"{purpose} needs a fast family, and this model keeps its own cache. "
                "Open it with sw.load, whose generate is that of transformers."
            )

    def _read(
        self,
        listed: Sequence[object],
        sampling_params: object,
        of_chat: ChatOptions,
        options: Mapping[str, Any],
        streaming: bool,
    ) -> calls.Work:
        params = params_for_each(len(listed), sampling_params, options)
        names = (name_of("chat" if is_chat(each) else "prompt", i, listed) for i, each in enumerate(listed))
        prompts = [self._prompts.read_any(*each, of_chat) for each in zip(listed, names, strict=True)]
        return self._prepare(prompts, params, streaming)

    def _with_stops(
        self, given: SamplingParams, prompt: Encoded, grammar: Grammar | None
    ) -> tuple[SamplingMetadata, Sequence[str]]:
        """And the stop strings."""
        if given.stop:
            self._prompts.require_tokenizer("stop")
        defaults, stops, reply = self._defaults, self._defaults.stop_strings(given), prompt.reply
        stop_ids = self._prompts.stop_ids(stops)
        if reply and not given.ignore_eos:
            defaults = replace(defaults, eos_ids=reply.protocol.end_ids(defaults.eos_ids))
            stops = (*stops, *reply.protocol.stop_strings) if grammar is None or grammar.opening else stops
        sampling = defaults.resolve(given, self._prompts.vocabulary, self.max_context, len(prompt.ids), grammar)
        return replace(sampling, stop_ids=sampling.stop_ids | stop_ids), stops

    def _prepare(self, prompts: list[Encoded], params: list[SamplingParams], streaming: bool) -> calls.Work:
        self._check_caller()
        work: list[OutputProcessor | BeamSearch] = []
        tokenless, stop_sets = self._tokenless, dict[frozenset[int], frozenset[int]]()  # one copy of each
        grammars: dict[tuple[int, ReplyPlan | None], Grammar | None] = {}
        for prompt_index, (prompt, given) in enumerate(zip(prompts, params, strict=True)):
            if given.num_beams > 1:
                self._require_fast_decoder("num_beams")
                if streaming:
                    raise InvalidArgument(
                        "num_beams cannot be used in a stream: the best text is known only at the end."
                    )
            if prompt.embedded and given.prompt_logprobs is not None:
                raise InvalidArgument("prompt_logprobs needs a prompt of text or ids, not of embeddings.")
            reply = prompt.reply
            if (key := (id(given), reply)) not in grammars:
                grammars[key] = self._grammars.read(given, ReplyGrammar(reply, given) if reply else None)
            sampling, stops = self._with_stops(given, prompt, grammars[key])
            sampling = replace(sampling, stop_ids=stop_sets.setdefault(sampling.stop_ids, sampling.stop_ids))
            special = reply.protocol.special.by_id if reply else self._prompts.skipped
            is_incremental = streaming or bool(stops)
            request = partial(Request, incremental=is_incremental, inputs=prompt.inputs, embedded=prompt.embedded)
            for index in range(given.n if given.num_beams == 1 else 1):
                first = request(self._client.new_id(), prompt.ids, sampling, index)
                assembler = OutputProcessor(first, prompt_index, stops, self._prompts.decode, special, reply)
                if given.num_beams == 1:
                    work.append(assembler)
                else:
                    work.append(BeamSearch(assembler, self._defaults.beams(given), self._prompts.vocabulary, tokenless))
        return work
