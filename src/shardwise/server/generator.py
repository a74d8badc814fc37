"""A language model as the server uses it."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.frontend.adapters import ChosenAdapter
from shardwise.frontend.async_calls import AsyncStream
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.inputs.prompts import Encoded, PromptReader
from shardwise.frontend.llm import LLM, engine_of
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.protocol.messages import Load
from shardwise.server import limits
from shardwise.server.api_error import ApiError, is_too_long

_TEMPLATE_INPUTS = ("add_generation_prompt", "continue_final_message", "documents")


class Generator:
    def __init__(self, llm: LLM, chat_template: str | None) -> None:
        self._engine, self._template = (engine := engine_of(llm)), chat_template
        self.close, self.check_open, self.ranks = engine.close, engine.client.check_open, engine.ranks
        self.max_context, self.decode, self.eos_ids = llm.max_context, engine.prompts.decode, engine.defaults.eos_ids
        _ = llm.tokenizer  # now, since a request that needed it would hold up the others for seconds
        if chat_template is not None:  # now, so that one that cannot be used stops the start
            engine.prompts.chats.protocol(ChatOptions(chat_template))
        self._counter = replace(engine.prompts, context=max(limits.TOKENIZED, 2 * self.max_context))
        self._adapter = ChosenAdapter()
        self._special_ids = set(engine.prompts.special_ids.values())
        self._decode_bytes: Callable[[list[int]], bytes] | None = None
        with contextlib.suppress(ShardwiseError):  # now, so that no request makes the others wait for it
            self._decode_bytes = engine.grammars.prepared().tokenizer.decode_bytes

    @property
    def load(self) -> Load:
        return self._engine.client.latest_load

    @property
    def can_chat(self) -> bool:
        prompts = self._engine.prompts
        return prompts.tokenizer is not None and bool(self._template or prompts.chats.has_template)

    def with_adapter(self, name: str) -> "Generator":
        """The same ranks, for one request."""
        adapted = copy.copy(self)
        adapted._adapter = self._engine.adapters.choose(name)
        adapted._template = adapted._adapter.template_unless(self._template)
        return adapted

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return dict(tokenizer.get_added_vocab()) if (tokenizer := self._engine.prompts.tokenizer) else {}

    def template_source(self, has_tools: bool) -> str:
        return self._engine.prompts.chats.source(self._template, has_tools)

    def read_prompt(self, prompt: object, name: str, special_tokens: bool = True) -> Encoded:
        return Encoded(self._engine.prompts.read(prompt, name, special_tokens=special_tokens))

    def read_chat(self, messages: object, name: str, options: ChatOptions) -> Encoded:
        return self._engine.prompts.read_chat(messages, name, self._checked(options))

    def tokenize(self, text: str, name: str, special_tokens: bool) -> list[int]:
        with self._beyond_the_context(name) as prompts:
            return prompts.read(text, name, 0, special_tokens) if text else []

    def tokenize_chat(self, messages: object, name: str, options: ChatOptions) -> list[int]:
        with self._beyond_the_context(name) as prompts:
            return prompts.read_chat(messages, name, self._checked(options)).ids

    def detokenize(self, ids: list[int], skips_special: bool) -> str:
        with self._beyond_the_context("tokens") as prompts:
            tokenizer, ids = prompts.require_tokenizer("/detokenize"), prompts.read(ids, "tokens", 0) if ids else []
        return str(tokenizer.decode(ids, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False))

    def names_of(self, ids: list[int]) -> list[str]:
        return list(self._engine.prompts.require_tokenizer("/tokenize").convert_ids_to_tokens(ids))

    def _checked(self, options: ChatOptions) -> ChatOptions:
        tokenizer = self._engine.prompts.require_tokenizer("A chat")
        for name in inspect.signature(tokenizer.apply_chat_template).parameters.keys() & (options.variables or ()):
            if name not in _TEMPLATE_INPUTS:
                raise InvalidArgument(f"chat_template_kwargs.{name} is not supported.")
        return replace(options, template=self._template)

    @contextlib.contextmanager
    def _beyond_the_context(self, name: str) -> Iterator[PromptReader]:
        """Clients count tokens to learn whether a text fits."""
        try:
            yield self._counter
        except InvalidArgument as error:
            if is_too_long(error):
                raise ApiError(400, f"{name} is over the limit of {self._counter.context:,} tokens.", name) from None
            raise

    def start(self, prompts: Sequence[Encoded], params: SamplingParams, streaming: bool) -> AsyncStream:
        """`LLM.astream` for several prompts. Unless streaming, pieces come only at the first token and the end."""
        work = self._engine.build_requests(list(map(self._adapter.put_on, prompts)), [params] * len(prompts), streaming)
        return AsyncStream(self._engine.client, work, owner=self._engine)

    def bytes_of(self, token: int) -> bytes:
        if self._decode_bytes:
            return self._decode_bytes([token])
        tokenizer = self._engine.prompts.tokenizer
        return str(tokenizer.decode([token]) if tokenizer else f"token_id:{token}").encode()

    def text_of(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def characters_of(self, token: int) -> int:
        """That it begins in the text."""
        return 0 if token in self._special_ids else sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token))
