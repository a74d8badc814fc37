"""Text generation on several ranks, from one call."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, overload

from shardwise.combinations import Limit
from shardwise.config import LLMArguments, Options
from shardwise.declarations import method_takes
from shardwise.distributed.caller.local_pool import Rank
from shardwise.distributed.caller.spare_ranks import spare_ranks
from shardwise.errors import InvalidArgument, check_keywords
from shardwise.frontend import calls
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.chat.tools import read_tools
from shardwise.frontend.inputs.prompts import is_chat, list_prompts, name_of
from shardwise.frontend.outputs import Completion
from shardwise.frontend.pooling.methods import PoolingMethods, open_pooling_model
from shardwise.frontend.sampling_params import SamplingParams, params_for_each
from shardwise.system import no_garbage_collection
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    import torch
    import transformers

    from shardwise.frontend.async_calls import AsyncStream
    from shardwise.frontend.llm_engine import LLMEngine

Prompt: TypeAlias = "str | Sequence[int] | torch.Tensor | Array | Mapping[str, Any]"  # the last three: embeddings
Chat = Sequence[Mapping[str, Any]]
Tool = Mapping[str, Any] | Callable[..., Any]  # a schema, or a function with type hints and a docstring
AdapterNames = str | Sequence[str | None] | None  # one for all the prompts, or one for each
ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]


class LLM(PoolingMethods):
    """A model that generates text, or that embeds, scores or classifies it, sharded over one or more devices.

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
        checked = Options(**options)
        with spare_ranks(_spares_for(checked)):
            with no_garbage_collection():
                from shardwise.frontend.engine_launcher import launch
            launched = launch(model, checked)
        self._model = open_pooling_model(launched, model, options) if isinstance(launched, str) else launched
        self._launched = launched

    @property
    def _engine(self) -> "LLMEngine":
        if isinstance(self._launched, str):
            raise InvalidArgument(
                f'This is for models that generate text, and this model\'s task is "{self._launched}". '
                'If it can generate too, open it with task="generate".'
            )
        return self._launched

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self._model.tokenizer

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self._model.max_context

    @property
    def route(self) -> str:
        """Which code runs the model, how it is batched and cached, and why no faster way applies."""
        return self._model.route

    @property
    def ranks(self) -> list[Rank]:
        """Each rank's `pid`, `host`, `device` and `weight_bytes`.

        `cache_bytes` is the size of its KV cache when that is full, or 0 if the model keeps its own.
        """
        return self._model.ranks

    def generate(
        self,
        prompts: "Prompt | Sequence[Prompt]",
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: AdapterNames = None,
        **options: Any,
    ) -> list[Completion]:
        """Continues one prompt or many, in one batch. Ctrl-C cancels the call, and leaves the model usable.

        Args:
            prompts: A prompt or a list of them. A prompt is a string, a list of token ids, or embeddings: a float
                tensor of shape `[tokens, width]`.
            sampling_params: One for all the prompts, or a list with one for each.
            adapter: The name of one of the model's `adapters`, or a list with a name or None for each prompt.
            **options: Fields of `SamplingParams`, such as `max_tokens=64`. They override `sampling_params`.

        Returns:
            `n` completions for each prompt, in order. It is a list even for one prompt.

        Raises:
            ValueError: A prompt or an option is not valid. No prompt has run then.
        """
        engine, listed = self._engine, list_prompts(prompts)
        params = params_for_each(len(listed), sampling_params, options)
        read = [
            chosen.put_on(engine.prompts.read_prompt(listed[i], name_of("prompt", i, listed)))
            for i, chosen in enumerate(engine.adapters.for_each(len(listed), adapter))
        ]
        return calls.complete(engine.client, engine.build_requests(read, params, streaming=False))

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        adapter: AdapterNames = None,
        **options: Any,
    ) -> Any:
        """Answers a conversation, using the model's chat template.

        Args:
            messages: A list such as `[{"role": "user", "content": "Hi"}]`, or a list of such chats.
            sampling_params: One for all the chats, or a list with one for each.
            chat_template: A Jinja template, or the path of one, to use instead of the model's.
            chat_template_kwargs: Variables for the template, such as `{"enable_thinking": False}`.
            tools: What the model may call: JSON schemas in OpenAI's form, or functions with type hints and a docstring.
            tool_choice: "auto" lets the model decide, "required" forces a call, and "none" hides the tools.
                `{"type": "function", "function": {"name": ...}}` forces a call of that tool.
            adapter: The name of one of the model's `adapters`, or a list with a name or None for each chat.
            **options: Fields of `SamplingParams`, such as `max_tokens=64`. They override `sampling_params`.

        Returns:
            The reply, as a `Completion`. Several chats, or `n` above 1, give a list of them.
        """
        several = isinstance(messages, list | tuple) and bool(messages) and not is_chat(messages)
        engine, chats = self._engine, list(messages) if several else [messages]
        params = params_for_each(len(chats), sampling_params, options)
        chat_options = _chat_options(chat_template, chat_template_kwargs, tools, tool_choice)
        read = [
            each.put_on(engine.prompts.read_chat(chats[i], name_of("chat", i, chats), each.chat_options(chat_options)))
            for i, each in enumerate(engine.adapters.for_each(len(chats), adapter))
        ]
        replies = calls.complete(engine.client, engine.build_requests(read, params, streaming=False))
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
        adapter: str | None = None,
        **options: Any,
    ) -> calls.Stream:
        """Generates from one prompt or one chat, a token at a time. The keywords are those of `chat`.

        Returns:
            An iterator with a `Completion` for each token, which holds only what is new. Leaving its loop cancels the
            request, and so does its `cancel()`, from any thread. A stream that nobody reads is paused.
        """
        chat_options = _chat_options(chat_template, chat_template_kwargs, tools, tool_choice)
        work = self._engine.read_requests([prompt], sampling_params, options, chat_options, True, adapter)
        return calls.Stream(self._engine.client, work, owner=self)

    async def agenerate(
        self,
        prompts: "Prompt | Chat | Sequence[Prompt | Chat]",
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        adapter: AdapterNames = None,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for asyncio. It also takes chats, with the keywords of `chat`.

        Cancelling its task cancels the requests.
        """
        import asyncio  # late, like all that only some programs need: imports are most of a quick start

        from shardwise.frontend import async_calls

        listed = [prompts] if is_chat(prompts) else list_prompts(prompts)
        chat_options = _chat_options(chat_template, chat_template_kwargs, tools, tool_choice)
        read = partial(self._engine.read_requests, listed, sampling_params, options, chat_options, False, adapter)
        return await async_calls.complete(self._engine.client, await asyncio.to_thread(read))

    def astream(
        self,
        prompt: "Prompt | Chat",
        sampling_params: SamplingParams | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "auto",
        adapter: str | None = None,
        **options: Any,
    ) -> "AsyncStream":
        """`stream` for asyncio: use it with `async for`. Cancelling the task cancels the request."""
        from shardwise.frontend.async_calls import AsyncStream

        chat_options = _chat_options(chat_template, chat_template_kwargs, tools, tool_choice)
        work = self._engine.read_requests([prompt], sampling_params, options, chat_options, True, adapter)
        return AsyncStream(self._engine.client, work, owner=self)

    def logits(self, prompt: Prompt, *, adapter: str | None = None) -> "torch.Tensor":
        """Runs one prompt through the model, with the named one of its `adapters` if any, and generates nothing.

        Returns:
            The logits after each of its tokens: float32, of shape `[tokens, vocabulary]`.
        """
        import torch

        return torch.from_numpy(self._engine.forward(prompt, "logits", adapter)[-1])

    def as_transformers(self) -> "transformers.PreTrainedModel":
        """Wraps the model for code that expects transformers, such as pipelines and logits processors.

        It needs an optimized model family.

        Returns:
            A model with transformers' own `generate`, which runs in this process while the ranks compute the logits.
        """
        from shardwise.frontend.as_transformers.model import transformers_model

        self._engine.require_optimized("as_transformers()")
        return transformers_model(self._engine)

    @overload
    def export_cache(
        self, prompt: str | Sequence[int] | Chat, path: None = None, *, adapter: str | None = None, **template: Any
    ) -> bytes: ...

    @overload
    def export_cache(
        self,
        prompt: str | Sequence[int] | Chat,
        path: str | os.PathLike[str],
        *,
        adapter: str | None = None,
        **template: Any,
    ) -> None: ...

    def export_cache(
        self,
        prompt: str | Sequence[int] | Chat,
        path: str | os.PathLike[str] | None = None,
        *,
        adapter: str | None = None,
        **template: Any,
    ) -> bytes | None:
        """Prefills a prompt and exports its KV cache, for `import_cache` in another process or on another host.

        It needs an optimized model family.

        Args:
            prompt: Text, token ids or a chat.
            path: The safetensors file to write. It may replace only an earlier cache file.
            adapter: The name of one of the model's `adapters`. The cache then serves only that adapter.
            **template: For a chat: `chat_template`, `chat_template_kwargs`, `tools` and `tool_choice`, as in `chat`.

        Returns:
            The file's bytes if there is no `path`, or else None.
        """
        self._engine.require_optimized("export_cache")
        check_keywords(template, inspect.signature(_chat_options).parameters)
        chosen, options = self._engine.adapters.choose(adapter), _chat_options(**template)
        options = chosen.chat_options(options) if is_chat(prompt) else options
        read = self._engine.prompts.read_any(prompt, "The prompt", options)
        if read.embedded:
            Limit.PROMPT_EMBEDDINGS.check(["export_cache"])
        if read.images:
            Limit.IMAGES.check(["export_cache"])
        return self._engine.cache_files.export(read.ids, path, chosen.number)

    def import_cache(self, source: bytes | str | os.PathLike[str]) -> list[int]:
        """Loads a KV cache from `export_cache`, so that prompts which start with its tokens skip their prefill.

        The weights and dtypes must be the same. The number of ranks and the backend may differ.

        Args:
            source: The path of the file, or its bytes.

        Returns:
            The token ids of the cached prompt.
        """
        self._engine.require_optimized("import_cache")
        return self._engine.cache_files.import_from(source)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Saves the weights as the ranks hold them, with the config and the tokenizer.

        `dtype`, `quantize` and `adapter` become part of the checkpoint, and `adapters` do not. It opens at any number
        of ranks, and also in transformers unless it is quantized.

        Args:
            folder: A new or empty folder, or one that `save` wrote before.
        """
        self._engine.save(folder)

    def warmup(self) -> None:
        """On XLA devices, compiles the programs for all the buckets now, so that no request waits for one."""
        self._engine.warmup()

    def close(self) -> None:
        """Ends the ranks and any open streams. Leaving a `with` block or dropping the last reference does the same."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_of(llm: LLM) -> "LLMEngine":
    """For the rest of this package. Users have no need of it, so it is no attribute."""
    return llm._engine


def _spares_for(options: Options) -> int:
    """Ranks to start at once. They help only while the caller has its own imports before it."""
    if "shardwise.frontend.engine_launcher" in sys.modules or "torch" in sys.modules or options.cluster:
        return 0
    ranks = options.pp * options.dp * (options.tp if isinstance(options.tp, int) else 1)
    return min(ranks, os.cpu_count() or 1)  # the memory for them is not checked yet


def _chat_options(
    chat_template: Any = None, chat_template_kwargs: Any = None, tools: Any = None, tool_choice: Any = "auto"
) -> ChatOptions:
    return ChatOptions(chat_template, chat_template_kwargs, read_tools(tools, tool_choice))
