"""Finding each reply of a chat in the template's text: what the model is given, and what it should then write."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shardwise.cli.finetune.conversation import Conversation, is_reply
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.history import Message
from shardwise.frontend.chat.probe import REASONING_FIELDS

_MARK = "shardwise0mark0"


class Turn(NamedTuple):
    prompt: str
    reply: str  # with the token that ends it


class TurnFinder:
    """Each reply is written as the last message of its chat, since a template may shorten the earlier ones.

    Args:
        stops: The tokens at which the model stops generating. The first ends a reply if the template has none.
    """

    def __init__(self, template: TrainingTemplate, stops: Sequence[str]) -> None:
        self._template, self._stops = template, stops
        self._stop = re.compile("|".join(map(re.escape, stops)))
        added = template.tokenizer.added_tokens_decoder
        self._special = {token.content: token_id for token_id, token in added.items() if token.special}
        self.checked_roles: set[tuple[str, bool]] = set()  # that the template keeps, as the first message or later

    def turns(self, given: Conversation) -> Iterator[Turn]:
        chat = self._template.fit(given)
        for index, message in enumerate(chat.messages):
            if index and is_reply(message):  # nothing prompts an opening message
                prompt, reply = self._locate(chat, index)
                reply = self._ended(chat, index, reply)
                _check_is_whole(message, reply)
                self._check_context(chat, chat.messages[:index])
                yield Turn(prompt, reply)

    def _check_context(self, chat: Conversation, messages: list[Message]) -> None:
        """Templates pass over roles that they do not know. A mark is sought, since they may escape the text."""
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role == "assistant" or not content or (role, not index) in self.checked_roles:
                continue
            marked = [*messages[:index], message | {"content": content + _MARK}, *messages[index + 1 :]]
            if _MARK not in self._template.write(chat, marked, asks_for_reply=True):
                raise InvalidArgument(
                    f"The chat template leaves the {role} message {reprlib.repr(content)} out, so the reply would be "
                    "learnt without it. Give it another role, remove it, or give a --chat-template that writes it."
                )
            self.checked_roles.add((role, not index))

    def _locate(self, chat: Conversation, index: int) -> Turn:
        *earlier, previous, message = chat.messages[: index + 1]
        prompt = self._template.write(chat, [*earlier, previous], asks_for_reply=True)
        whole = self._template.write(chat, [*earlier, previous, message])
        if whole.startswith(prompt):
            return Turn(prompt, whole.removeprefix(prompt))
        # The reply changes what comes before it, so only what follows the previous message is compared.
        marked = [*earlier, previous | {"content": previous["content"] + _MARK}]
        closing = _after_mark(self._template.write(chat, marked))
        opening = _after_mark(self._template.write(chat, marked, asks_for_reply=True))
        written = _after_mark(self._template.write(chat, [*marked, message]))
        shared = shared_length(opening, written)
        has_header = shared == len(opening) or shared > shared_length(opening, closing)
        if not (has_header and prompt.endswith(opening) and whole.endswith(written[shared:])):
            raise _not_located(f"it prompts with {opening!r}, and writes {reprlib.repr(written)}")
        if shared < len(opening):
            self._template.note(
                f"The chat template's prompt ends in {opening!r}, but it does not begin every saved reply so. Those "
                "are trained as it writes them. Check that the lines' reasoning and chat_template_kwargs agree."
            )
        return Turn(prompt[: len(prompt) - len(opening) + shared], written[shared:])

    def _ended(self, chat: Conversation, index: int, reply: str) -> str:
        """Up to the token that ends the turn. The model never writes what a template puts after that."""
        written = [chat.messages[index].get(field) for field in ("content", "tool_calls", *REASONING_FIELDS)]
        quoted = len(self._stop.findall(json.dumps(written, ensure_ascii=False)))
        if ends := list(self._stop.finditer(reply))[quoted:]:
            return reply[: ends[0].end()]
        if stop := self._stop_that_opens_next(chat, index, reply):
            return reply + stop
        if last := _ending_among(self._special, reply.rstrip()):
            if last not in self._stops and "tool_calls" not in chat.messages[index]:
                self._template.note(
                    f"Replies end in {last}, at which this model's generation settings do not stop. "
                    f"Generate with --stop-token-ids {self._special[last]}."
                )
            return reply.rstrip()
        return reply + self._stops[0]

    def _stop_that_opens_next(self, chat: Conversation, index: int, reply: str) -> str | None:
        """As in GLM's templates, where a turn ends with the role of the next one."""
        message = chat.messages[index]
        call = message.get("tool_calls", [None])[0]
        answer = {"role": "tool", "tool_call_id": call.get("id", "")} if call else {"role": "user"}
        try:
            text = self._template.write(chat, [*chat.messages[: index + 1], answer | {"content": _MARK}])
        except InvalidArgument:
            return None
        before = text.partition(_MARK)[0]
        *_, stop = [None, *self._stop.finditer(before)]
        ending = reply.strip()[-8:]  # no more, since its beginning may have been shortened
        return stop[0] if stop and ending and before[: stop.start()].rstrip().endswith(ending) else None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their common beginning."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _ending_among(tokens: Collection[str], text: str) -> str | None:
    return max((token for token in tokens if text.endswith(token)), key=len, default=None)


def _after_mark(text: str) -> str:
    if _MARK not in text:
        raise _not_located("it leaves out the message before it")
    return text.rpartition(_MARK)[2]


def _not_located(reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"A reply cannot be located in the text of the chat template: {reason}. Give another as --chat-template."
    )


def _check_is_whole(message: Message, reply: str) -> None:
    # Templates set their own white space around reasoning.
    pieces = [("text", piece) for piece in re.split("</?think>", message["content"])]
    pieces += [(field, message[field]) for field in REASONING_FIELDS if isinstance(message.get(field), str)]
    pieces += [("call of", call["function"]["name"]) for call in message.get("tool_calls", ())]
    for (kind, piece), times in Counter(pieces).items():
        if reply.count(piece.strip()) < times:
            raise InvalidArgument(
                f"The chat template leaves a reply's {kind} {reprlib.repr(piece)} out, so it would not be learnt. "
                "Remove it, or give a --chat-template that writes it."
            )
