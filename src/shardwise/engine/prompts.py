"""From what users pass as prompts and chats to checked token ids."""

import contextlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Any

from shardwise.backends.interface import NO_TOKEN
from shardwise.checkpoint.dtypes import Array
from shardwise.engine.chat_parts import Parts, read_parts, shaped
from shardwise.engine.embeddings import holds_floats, is_embedded, read_embedded
from shardwise.engine.image_processor import ImageProcessor
from shardwise.engine.images import open_images
from shardwise.engine.messages import Embedded
from shardwise.errors import InvalidArgument, check_integer, explained


def _plain(value: Any) -> Any:
    """Tensors and arrays of ids as lists."""
    return value.tolist() if hasattr(value, "tolist") and not is_embedded(value) else value


def list_prompts(prompts: Any) -> list[object]:
    """A lone string, a flat list of ids, or a table of embeddings is one prompt."""
    prompts = list(prompts) if holds_floats(prompts, 3) else _plain(prompts)
    if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes | Mapping) or is_embedded(prompts):
        return [prompts]
    listed = list(map(_plain, prompts))
    return [listed] if not listed or isinstance(listed[0], Number) else listed


def name_of(kind: str, index: int, among: Sequence[object]) -> str:
    """For error messages."""
    return f"The {kind}" if len(among) == 1 else f"The {kind} at index {index}"


def is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and not is_embedded(first)


@dataclass(frozen=True)
class Encoded:
    """A prompt or a chat that has been read and checked."""

    ids: list[int]
    inputs: Mapping[str, Array] = field(default_factory=dict)  # more for the model's forward, such as an image's
    embedded: Embedded | None = None


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Any  # None if the model has none
    vocabulary: int
    context: int
    images: ImageProcessor | str | None = None  # for a vision-language model; a string says why it takes none
    embedding_width: int | None = None  # None unless the fast decoder runs
    is_for_embeddings: bool = False

    def require_tokenizer(self, purpose: str) -> Any:
        if self.tokenizer is None:
            raise InvalidArgument(f"{purpose} needs a tokenizer, and the model has none. Pass tokenizer=, or use ids.")
        return self.tokenizer

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return ""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def stop_ids(self, stops: Sequence[str]) -> frozenset[int]:
        """Special tokens never show in the text, so a stop string that is one must stop by its id."""
        return frozenset(self.special_ids[stop] for stop in stops if stop in self.special_ids)

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder if self.tokenizer else {}
        return {token.content: token_id for token_id, token in added.items() if token.special}

    def read(self, prompt: object, name: str, new_tokens: int = 1) -> list[int]:
        """`new_tokens` of the context must be left after it."""
        prompt = _plain(prompt)
        if isinstance(prompt, str):
            return self._checked(self._encode(prompt, name, special_tokens=True), name, new_tokens)
        if is_chat(prompt) or not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            advice = " Use chat() for messages." if is_chat([prompt]) or is_chat(prompt) else ""
            raise InvalidArgument(f"{name} must be a string or a list of ids, not {reprlib.repr(prompt)}.{advice}")
        if prompt and isinstance(prompt[0], str | list | tuple):
            raise InvalidArgument(f"{name} must be one string or one list of ids, not {reprlib.repr(prompt)}.")
        return self._checked(prompt, name, new_tokens)

    def read_prompt(self, prompt: object, name: str, new_tokens: int = 1) -> Encoded:
        """As `read`, and embeddings too."""
        if not is_embedded(prompt):
            return Encoded(self.read(prompt, name, new_tokens))
        embedded = read_embedded(prompt, name, self.embedding_width)
        self.check_length(embedded.count, name, new_tokens)
        return Encoded([NO_TOKEN] * embedded.count, embedded=embedded)

    def check_length(self, tokens: int, name: str, new_tokens: int) -> None:
        if not tokens:
            raise InvalidArgument(f"{name} is empty.")
        if tokens + new_tokens > self.context:
            raise self._too_long(name, str(tokens))

    def read_any(self, prompt: object, name: str, template: str | None, options: Mapping[str, Any] | None) -> Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        if is_chat(prompt):
            return self.read_chat(prompt, name, template, options)
        if template is not None or options is not None:
            raise InvalidArgument("chat_template and chat_template_kwargs need a list of messages, not a prompt.")
        return self.read_prompt(prompt, name)

    def read_chat(self, messages: Any, name: str, template: str | None, options: Mapping[str, Any] | None) -> Encoded:
        tokenizer = self.require_tokenizer("A chat")
        if not is_chat(messages) or not all(map(_is_message, messages)):
            raise InvalidArgument(
                f'{name} must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
                f"not {reprlib.repr(messages)}."
            )
        processor = self.images if isinstance(self.images, ImageProcessor) else None
        if template is None and processor:
            template = processor.chat_template
        if template is None and not tokenizer.chat_template:
            raise InvalidArgument(
                "The model has no chat template. Use generate, or give one as chat_template (--chat-template)."
            )
        parts = read_parts(messages, name)
        if processor:
            return self._read_for_vision(parts, name, template, options, processor)
        if parts.images:
            reason = self.images or "It is no vision-language model."
            raise InvalidArgument(f"{name} has an image. Only text can be sent to this model. {reason}")
        text = self._render(shaped(parts.messages), name, template, options)
        # The template writes its own special tokens.
        return Encoded(self._checked(self._encode(text, name, special_tokens=False), name, 1))

    def _read_for_vision(
        self,
        parts: Parts,
        name: str,
        template: str | None,
        options: Mapping[str, Any] | None,
        processor: ImageProcessor,
    ) -> Encoded:
        as_lists = not self._takes_strings(template)
        text = self._render(shaped(parts.messages, as_lists, hide_images=True), name, template, options)
        # As in transformers: these templates may leave the first token to the tokenizer.
        special_tokens = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        ids, inputs = self._encode(text, name, special_tokens), dict[str, Array]()
        if parts.images:
            text = self._render(shaped(parts.messages, as_lists), name, template, options)
            images = open_images(parts.images, name)
            if (estimate := processor.estimate_tokens(images)) > 2 * self.context:  # spares their large arrays
                raise self._too_long(name, f"about {estimate}")
            ids, inputs = processor.encode(text, images, name, special_tokens)
        return Encoded(self._checked(ids, name, 1), inputs)

    def _takes_strings(self, template: str | None) -> bool:
        """Some templates of vision-language models, as LLaVA's, drop any content that is not a list."""
        with contextlib.suppress(InvalidArgument):
            return "A sample" in self._render([{"role": "user", "content": "A sample"}], "", template, None)
        return False

    def _render(self, messages: list[Any], name: str, template: str | None, options: Mapping[str, Any] | None) -> str:
        with explained(f"{name} does not fit the chat template", InvalidArgument):
            options = dict(options or {})
            options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _encode(self, text: str, name: str, special_tokens: bool) -> list[int]:
        tokenizer = self.require_tokenizer("A prompt in text")

        def encode(part: str) -> list[int]:
            with explained(f"{name} is not text that the tokenizer can read", InvalidArgument):
                return list(tokenizer.encode(part, add_special_tokens=special_tokens, verbose=False))

        sample = 16 * self.context
        while sample < len(text):  # a text far too long is refused without reading all of it
            if len(encode(text[:sample])) > 2 * self.context:
                raise self._too_long(name, f"{len(text):,} characters and over {2 * self.context}")
            sample *= 4
        ids = encode(text) if text else []
        if isinstance(self.images, ImageProcessor):
            self.images.refuse_placeholders(ids, name)
        return ids

    def _checked(self, ids: Sequence[Any], name: str, new_tokens: int) -> list[int]:
        self.check_length(len(ids), name, new_tokens)
        if all(type(token) is int and 0 <= token < self.vocabulary for token in ids):
            return list(ids)
        what = f"{name} has an id outside the vocabulary of {self.vocabulary}: an id"
        return [check_integer(what, _plain(token), 0, self.vocabulary - 1) for token in ids]

    def _too_long(self, name: str, size: str) -> InvalidArgument:
        if self.is_for_embeddings:
            return InvalidArgument(
                f"{name} has {size} tokens, but the model takes {self.context}. Shorten or split it."
            )
        return InvalidArgument(
            f"{name} has {size} tokens, but the context holds {self.context}, new tokens included. "
            "Shorten it, or raise max_context and kv_cache_tokens if the model allows."
        )


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message
