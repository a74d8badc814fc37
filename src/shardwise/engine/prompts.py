"""From what users pass as prompts and chats to checked token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from typing import Any

from shardwise.checkpoint.dtypes import Array
from shardwise.errors import InvalidArgument, check_integer, explained


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def list_prompts(prompts: object) -> list[object]:
    """A lone string, or a flat list of ids, is one prompt."""
    prompts = _plain(prompts)
    if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    listed = list(map(_plain, prompts))
    return [listed] if not listed or isinstance(listed[0], Number) else listed


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


@dataclass(frozen=True)
class Encoded:
    """A prompt or a chat that has been read and checked."""

    ids: list[int]
    inputs: Mapping[str, Array] = field(default_factory=dict)  # more for the model's forward, such as an image's


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Any  # None if the model has none
    vocabulary: int
    context: int
    images: Any = None  # what reads them, for a vision-language model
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
        return frozenset(self._special_ids[stop] for stop in stops if stop in self._special_ids)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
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

    def read_any(self, prompt: object, name: str, template: str | None, options: Mapping[str, Any] | None) -> Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        if is_chat(prompt):
            return self.read_chat(prompt, name, template, options)
        if template is not None or options is not None:
            raise InvalidArgument("chat_template and chat_template_kwargs need a list of messages, not a prompt.")
        return Encoded(self.read(prompt, name))

    def read_chat(self, messages: Any, name: str, template: str | None, options: Mapping[str, Any] | None) -> Encoded:
        tokenizer = self.require_tokenizer("A chat")
        if not is_chat(messages) or not all(map(_is_message, messages)):
            raise InvalidArgument(
                f'{name} must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
                f"not {reprlib.repr(messages)}."
            )
        if template is None and not tokenizer.chat_template:
            raise InvalidArgument(
                "The model has no chat template. Use generate, or give one as chat_template (--chat-template)."
            )
        with explained(f"{name} does not fit the chat template", InvalidArgument):
            options = dict(options or {})
            options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
            text = tokenizer.apply_chat_template(
                list(map(_with_text_content, messages)), chat_template=template, tokenize=False, **options
            )
        # The template writes its own special tokens.
        return Encoded(self._checked(self._encode(text, name, special_tokens=False), name, 1))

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
        return encode(text) if text else []

    def _checked(self, ids: Sequence[Any], name: str, new_tokens: int) -> list[int]:
        if not ids:
            raise InvalidArgument(f"{name} is empty.")
        if len(ids) + new_tokens > self.context:
            raise self._too_long(name, str(len(ids)))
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


def _with_text_content(message: Mapping[str, Any]) -> dict[str, Any]:
    """Text models' templates expect a string, and some would print a list of parts as Python code."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return dict(message)
    if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        raise InvalidArgument(f"Only text can be sent to this model, not {reprlib.repr(parts)}.")
    return {**message, "content": "\n".join(part["text"] for part in parts)}
