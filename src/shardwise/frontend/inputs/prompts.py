"""From what users pass as prompts and chats to checked token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Number
from typing import TYPE_CHECKING, Any, cast

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.backends.interface import NO_TOKEN
from shardwise.errors import InvalidArgument, check_integer, explained
from shardwise.frontend.chat.escapes import MARK, can_unescape, unescaping
from shardwise.frontend.chat.history import unparsed_arguments
from shardwise.frontend.chat.parts import read_parts
from shardwise.frontend.chat.protocol import ReplyPlan
from shardwise.frontend.chat.reader import Chat, ChatOptions, ChatReader
from shardwise.frontend.inputs.embeddings import holds_floats, is_embedded, read_embedded
from shardwise.frontend.inputs.images import open_images
from shardwise.protocol.messages import Embedded
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    from shardwise.frontend.inputs.image_prompts import ImageEncoder, ImagePrompt
    from shardwise.frontend.inputs.token_finder import TokenFinder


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
    reply: ReplyPlan | None = None  # for a chat
    images: "ImagePrompt | None" = None  # for the decoder, instead of `inputs`
    adapter: int = 0  # as in a Request


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Any  # None if the model has none
    vocabulary: int
    context: int
    images: ImageProcessor | str | None = None  # for a vision-language model; a string says why it takes none
    embedding_width: int | None = None  # None where the model runs on transformers' code
    token_finder: "TokenFinder | None" = None  # for a model that needs the ids of embedded prompts
    given_width: int = 0  # of the decoder's vectors, if they have more than the embedding
    image_encoder: "ImageEncoder | None" = None  # where the decoder takes images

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

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """The ids of one of `bad_words`: at the start of a text, after a space, and at the start of a line."""
        encode = partial(_ids, self.require_tokenizer("bad_words"), name="One of bad_words", special_tokens=False)
        word = word.lstrip(" ") or word
        found, line_end = [encode(word)], encode("\n")
        for text in (word, f" {word}"):  # SentencePiece adds a space to a text's start, and the line end takes it
            ids = encode(f"\n{text}")
            found.append(ids[len(line_end) :] if ids[: len(line_end)] == line_end else encode(text))
        return {tuple(ids) for ids in found if ids and max(ids) < self.vocabulary}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder if self.tokenizer else {}
        return {token.content: token_id for token_id, token in added.items() if token.special}

    @cached_property
    def skipped(self) -> dict[int, str]:
        """The special tokens, each with no text."""
        return dict.fromkeys(self.special_ids.values(), "")

    @cached_property
    def spelled(self) -> dict[int, str]:
        """The special tokens, each with its own text."""
        return {token: text for text, token in self.special_ids.items()}

    @cached_property
    def chats(self) -> ChatReader:
        own = self.images.chat_template if isinstance(self.images, ImageProcessor) else None
        return ChatReader(self.require_tokenizer("A chat"), own)

    @cached_property
    def _unescaping(self) -> Any:
        return unescaping(self.tokenizer)

    @cached_property
    def _unescaping_images(self) -> ImageProcessor:
        return cast(ImageProcessor, self.images).with_tokenizer(unescaping)

    def read(self, prompt: object, name: str, new_tokens: int = 1, special_tokens: bool = True) -> list[int]:
        """`new_tokens` of the context must be left after it."""
        prompt = _plain(prompt)
        if isinstance(prompt, str):
            ids = self._encode(prompt, name, special_tokens)
            if not ids and self.tokenizer.bos_token_id is not None:
                ids = [self.tokenizer.bos_token_id]  # as transformers' generate begins without a prompt
            return self._checked(ids, name, new_tokens)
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
        embedded = read_embedded(prompt, name, self.embedding_width, self.given_width)
        self.check_length(embedded.count, name, new_tokens)
        if self.token_finder and embedded.vectors is not None:
            return Encoded(self.token_finder.ids_of(embedded.vectors, name))
        return Encoded([NO_TOKEN] * embedded.count, embedded=embedded)

    def check_length(self, tokens: int, name: str, new_tokens: int) -> None:
        if not tokens:
            raise InvalidArgument(f"{name} is empty.")
        if tokens + new_tokens > self.context:
            raise self._too_long(name, str(tokens))

    def read_any(self, prompt: object, name: str, options: ChatOptions) -> Encoded:
        if is_chat(prompt):
            return self.read_chat(prompt, name, options)
        if options != ChatOptions():
            raise InvalidArgument(
                "chat_template, chat_template_kwargs and tools need a list of messages, not a prompt."
            )
        return self.read_prompt(prompt, name)

    def read_chat(self, messages: Any, name: str, options: ChatOptions) -> Encoded:
        self.require_tokenizer("A chat")
        if not is_chat(messages) or not all(map(_is_message, messages)):
            raise InvalidArgument(
                f'{name} must be a list of messages such as {{"role": "user", "content": "Hi"}}, '
                f"not {reprlib.repr(messages)}."
            )
        self._refuse_far_too_long(unparsed_arguments(messages), name)  # parsed, they would take twenty times as much
        messages, images = read_parts(messages, name)
        chat = Chat(self.chats.protocol(options), messages, options, name)
        if isinstance(self.images, ImageProcessor):
            return self._read_for_vision(chat, images, name, self.images)
        if images:
            reason = self.images or "It is no vision-language model."
            raise InvalidArgument(f"{name} has an image. Only text can be sent to this model. {reason}")
        text = chat.render()
        ids = self._encode_chat(text, name, special_tokens=False)  # the template writes its own
        return Encoded(self._checked(ids, name, 1), reply=chat.plan(text))

    def _read_for_vision(self, chat: Chat, given: list[object], name: str, processor: ImageProcessor) -> Encoded:
        text = chat.render(hide_images=True)
        # As in transformers: these templates may leave the first token to the tokenizer.
        special_tokens = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        ids, inputs = self._encode_chat(text, name, special_tokens), dict[str, Array]()
        if MARK in text:  # a placeholder is refused even so, since it may be meant for an image
            self._encode(text.replace(MARK, ""), name, special_tokens)
        if given:
            text, images = chat.render(), open_images(given, name)
            if (estimate := processor.estimate_tokens(images)) > 2 * self.context:  # spares their large arrays
                raise self._too_long(name, f"about {estimate}")
            processor = self._unescaping_images if MARK in text else processor
            ids, inputs = processor.encode(text, images, name, special_tokens)
            if self.image_encoder:
                from shardwise.frontend.inputs.image_prompts import ImagePrompt  # late, since it imports the decoder

                ids = self._checked(ids, name, 1)
                return Encoded(ids, reply=chat.plan(text), images=ImagePrompt(self.image_encoder, ids, images, name))
        return Encoded(self._checked(ids, name, 1), inputs, reply=chat.plan(text))

    def _encode_chat(self, text: str, name: str, special_tokens: bool) -> list[int]:
        is_escaped = MARK in text and can_unescape(self.tokenizer)
        return self._encode(text, name, special_tokens, self._unescaping if is_escaped else None)

    def _encode(self, text: str, name: str, special_tokens: bool, tokenizer: Any = None) -> list[int]:
        tokenizer = self.require_tokenizer("A prompt in text") if tokenizer is None else tokenizer
        self._refuse_far_too_long(text, name)
        ids = _ids(tokenizer, text, name, special_tokens) if text else []
        if isinstance(self.images, ImageProcessor):
            self.images.refuse_placeholders(ids, name)
        return ids

    def _refuse_far_too_long(self, text: str, name: str) -> None:
        """Without reading all of it."""
        sample = 16 * self.context
        while sample < len(text):
            if len(_ids(self.tokenizer, text[:sample], name, special_tokens=False)) > 2 * self.context:
                raise self._too_long(name, f"{len(text):,} characters and over {2 * self.context}")
            sample *= 4

    def _checked(self, ids: Sequence[Any], name: str, new_tokens: int) -> list[int]:
        self.check_length(len(ids), name, new_tokens)
        if all(type(token) is int and 0 <= token < self.vocabulary for token in ids):
            return list(ids)
        what = f"{name} has an id outside the vocabulary of {self.vocabulary}: an id"
        return [check_integer(what, _plain(token), 0, self.vocabulary - 1) for token in ids]

    def _too_long(self, name: str, size: str) -> InvalidArgument:
        return InvalidArgument(
            f"{name} has {size} tokens, but the context holds {self.context}, new tokens included. "
            "Shorten it, or raise max_context and kv_cache_tokens if the model allows."
        )


def _ids(tokenizer: Any, text: str, name: str, special_tokens: bool) -> list[int]:
    with explained(f"{name} is not text that the tokenizer can read", InvalidArgument):
        return list(tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if message["role"] == "tool" and isinstance(content, Mapping | int | float):
        return True
    return isinstance(content, str | list) or (content is None and message["role"] == "assistant")
