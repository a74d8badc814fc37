"""A stand-in for a transformers tokenizer. It loads the real one for whatever it is not sure to do exactly alike."""

import contextlib
import copy
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.frontend.chat.probe import REASONING_FIELDS
from shardwise.tensors.dtypes import Array

ATTRIBUTES = (
    *("bos_token", "eos_token", "pad_token", "bos_token_id", "eos_token_id", "unk_token_id"),
    *("chat_template", "response_template", "special_tokens_map", "split_special_tokens"),
)


@dataclass(frozen=True)
class TokenizerFacts:
    """What the real tokenizer has beside its backend."""

    attributes: Mapping[str, Any]
    length: int
    token_ids: Array
    own_templates: Mapping[bool, str]  # the one that it chooses, by whether there are tools
    reserved: frozenset[str]  # the keywords of apply_chat_template that are not simply passed to the template
    drops_none: bool  # from messages
    checked_templates: frozenset[str] = frozenset()


class PlainTokenizer:
    """Its methods take the arguments that shardwise passes."""

    def __init__(self, facts: TokenizerFacts, backend_json: bytes, real: Callable[[], Any]) -> None:
        from tokenizers import Tokenizer

        vars(self).update(facts.attributes)
        self._facts, self._real, self.token_ids = facts, real, facts.token_ids
        self.backend_tokenizer = Tokenizer.from_buffer(backend_json)
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.no_truncation()

    def __len__(self) -> int:
        return self._facts.length

    @property
    def added_tokens_decoder(self) -> Any:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        if self.backend_tokenizer.encode_special_tokens != (splits := self._facts.attributes["split_special_tokens"]):
            self.backend_tokenizer.encode_special_tokens = splits  # neither the JSON nor a copy keeps it
        [encoding] = self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(
        self, ids: list[int], skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> str:
        if clean_up_tokenization_spaces is False:
            return str(self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))
        return str(
            self._real().decode(ids, skip_special_tokens, clean_up_tokenization_spaces=clean_up_tokenization_spaces)
        )

    def convert_tokens_to_ids(self, token: str) -> Any:
        found = self.backend_tokenizer.token_to_id(token)
        return self._facts.attributes["unk_token_id"] if found is None else found

    def convert_ids_to_tokens(self, token: int) -> Any:
        return self.backend_tokenizer.id_to_token(token)

    def get_chat_template(self, name: str | None, tools: object) -> Any:
        own = self._facts.own_templates.get(tools is not None) if name is None else None
        return own or self._real().get_chat_template(name, tools)

    def apply_chat_template(self, messages: Any, chat_template: str, **options: Any) -> Any:
        if chat_template in self._facts.checked_templates and self.can_render(messages, options):
            from jinja2.exceptions import SecurityError

            with contextlib.suppress(SecurityError):  # what is forbidden depends on the version of transformers
                return self.render(messages, chat_template, options)
        return self._real().apply_chat_template(messages, chat_template=chat_template, **options)

    def can_render(self, messages: Any, options: Mapping[str, Any]) -> bool:
        """Whether transformers would hand these to the template as they are."""
        special = {name: options[name] for name in options.keys() & self._facts.reserved}
        tools = options.get("tools")
        return (
            (special.pop("tokenize", True), special.pop("continue_final_message", False)) == (False, False)
            and special.keys() <= {"tools", "add_generation_prompt"}
            and _is_json([messages, dict(options)])
            and all(type(each) is list and all(type(own) is dict for own in each) for each in (messages, tools or []))
            and bool(messages)
            and all(each.get(name) == each.get(REASONING_FIELDS[0]) for each in messages for name in REASONING_FIELDS)
        )

    def render(self, messages: Any, source: str, options: Mapping[str, Any]) -> str:
        from shardwise.frontend.reopening.jinja import compiled

        if self._facts.drops_none:
            messages = [{name: own for name, own in each.items() if own is not None} for each in messages]
        usual = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": False}
        given = {name: each for name, each in options.items() if name not in ("tokenize", "continue_final_message")}
        return compiled(source).render(self._facts.attributes["special_tokens_map"] | usual | given)


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(name) is str and _is_json(each) for name, each in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


class Lazy:
    """A value that is made once, when it is first asked for."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._lock, self._value = make, threading.Lock(), list[Any]()

    @property
    def is_made(self) -> bool:
        return bool(self._value)

    def __call__(self) -> Any:
        with self._lock:
            if not self._value:
                self._value.append(self._make())
        return self._value[0]


class LazyTokenizer:
    """The plain one until the real one is loaded, and then that, since a user who has it may change it."""

    def __init__(self, facts: TokenizerFacts, backend_json: bytes, files: Lazy) -> None:
        self._files, self._plain = files, PlainTokenizer(facts, backend_json, lambda: files().tokenizer)

    @property
    def _present(self) -> Any:
        return self._files().tokenizer if self._files.is_made else self._plain

    @property
    def token_ids(self) -> Any:
        return list(self.get_vocab().values()) if self._files.is_made else self._plain.token_ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._present if hasattr(self._plain, name) else self._files().tokenizer, name)

    def __len__(self) -> int:
        return len(self._present)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._present, memo)
