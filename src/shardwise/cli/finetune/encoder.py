"""From a line of the data to token ids, with those marked that the model should learn to write."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwise.cli.finetune.conversation import Conversation, read_chat
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.cli.finetune.turns import TurnFinder, shared_length
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.history import Message


class TrainingSequence(NamedTuple):
    """One sequence. Its first token is never trained, since nothing predicts it."""

    ids: list[int]
    trained: list[bool]


class EncodedLine(NamedTuple):
    sequences: list[TrainingSequence]  # several, where a reply is not written the same in the prompts of later ones
    was_cut: bool
    messages: list[Message] | None


class Encoder:
    """`stop_ids` are those at which the model stops generating. The first ends a text."""

    def __init__(self, template: TrainingTemplate, stop_ids: Sequence[int], vocabulary: int, max_length: int) -> None:
        self._tokenizer, self._eos = template.tokenizer, stop_ids[0]
        self._vocabulary, self.max_length = vocabulary, max_length
        self._finder = TurnFinder(template, [self._tokenizer.decode([each]) for each in stop_ids])
        self.template = template

    @property
    def can_be_sent(self) -> bool:
        """Another rank cannot unpickle a tokenizer whose code came with the model."""
        return not type(self._tokenizer).__module__.startswith("transformers_modules")

    def forget_earlier_lines(self) -> None:
        self._finder.checked_roles.clear()

    def encode(self, line: Mapping[str, Any], prompt: str = "") -> EncodedLine:
        """The line has "messages", or else a "text" that begins with `prompt`."""
        chat = read_chat(line) if line.get("messages") is not None else None
        whole = self._of_chat(chat) if chat else self._of_text(line["text"], prompt)
        cut = (TrainingSequence(each.ids[: self.max_length], each.trained[: self.max_length]) for each in whole)
        was_cut = any(len(each.ids) > self.max_length for each in whole)
        return EncodedLine([each for each in cut if any(each.trained)], was_cut, chat.messages if chat else None)

    def _of_text(self, text: str, prompt: str) -> list[TrainingSequence]:
        if not text.strip():
            return []
        ids = self._ids_of_text(text)
        start = max(1, shared_length(self._ids_of_text(prompt), ids)) if prompt else 1
        return [TrainingSequence([*ids, self._eos], [False] * start + [True] * (len(ids) + 1 - start))]

    def _ids_of_text(self, text: str) -> list[int]:
        ids = self._ids(text, special_tokens=True)
        # The text may spell out what the tokenizer adds.
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        while ids[-1:] == [self._eos]:
            ids.pop()
        return ids

    def _of_chat(self, chat: Conversation) -> list[TrainingSequence]:
        sequences: list[TrainingSequence] = []
        for prompt, reply in self._finder.turns(chat):
            # The template writes its own special tokens. One token may span the end of the prompt and the reply.
            ids = self._ids(prompt + reply, special_tokens=False)
            start = max(1, shared_length(self._ids(prompt, special_tokens=False), ids))
            trained = [False] * start + [True] * (len(ids) - start)
            if sequences and ids[: min(start, len(sequences[-1].ids))] == sequences[-1].ids:
                former = sequences.pop()
                trained[: len(former.ids)] = former.trained
            sequences.append(TrainingSequence(ids, trained))
            if start > self.max_length:  # and so would every later reply
                break
        return sequences

    def _ids(self, text: str, special_tokens: bool) -> list[int]:
        with explained("The tokenizer cannot read the text, which may hold half of a surrogate pair", InvalidArgument):
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)
        if (highest := max(ids, default=0)) >= self._vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(highest)
            raise InvalidArgument(
                f"The token {token!r} has the id {highest}, but the model has only {self._vocabulary}. Remove it."
            )
        return ids
