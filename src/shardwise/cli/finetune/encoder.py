"""From a line of the data to token ids, with those marked that the model should learn to write."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwise.cli.finetune.columns import unused_fields
from shardwise.cli.finetune.conversation import Conversation, read_chat
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.cli.finetune.turns import TurnFinder, shared_length
from shardwise.errors import InvalidArgument, explained


class TrainingSequence(NamedTuple):
    """One sequence. Its first token is never trained, since nothing predicts it."""

    ids: list[int]
    trained: list[bool]


class Example(NamedTuple):
    sequences: list[TrainingSequence]  # several, where a reply is not written the same in the prompts of later ones
    was_cut: bool
    unused_fields: list[str]


class Encoder:
    """`stop_ids` are those at which the model stops generating. The first ends a text."""

    def __init__(self, template: TrainingTemplate, stop_ids: Sequence[int], vocabulary: int, max_length: int) -> None:
        self._tokenizer, self._eos = template.tokenizer, stop_ids[0]
        self._vocabulary, self.max_length = vocabulary, max_length
        self._finder = TurnFinder(template, [self._tokenizer.decode([each]) for each in stop_ids])

    def encode(self, line: Mapping[str, Any]) -> Example:
        text, messages = line.get("text"), line.get("messages")
        if text is not None and messages is not None:
            raise InvalidArgument('A line has "text" or "messages", not both. Remove the one not to train on.')
        if text is None and messages is None:
            raise InvalidArgument(
                f'A line needs "text" or "messages", and this one is {reprlib.repr(line)}. Write a prompt and its '
                'reply as {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.'
            )
        chat = None if messages is None else read_chat(line)
        whole = self._of_chat(chat) if chat else self._of_text(text)
        unused = unused_fields(line, chat.messages if chat else None)
        cut = (TrainingSequence(each.ids[: self.max_length], each.trained[: self.max_length]) for each in whole)
        was_cut = any(len(each.ids) > self.max_length for each in whole)
        return Example([each for each in cut if any(each.trained)], was_cut, unused)

    def _of_text(self, text: object) -> list[TrainingSequence]:
        if not isinstance(text, str):
            raise InvalidArgument(f"text must be a string, not {reprlib.repr(text)}.")
        if not text.strip():
            return []
        ids = self._ids(text, special_tokens=True)
        # The text may spell out what the tokenizer adds.
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        while ids[-1:] == [self._eos]:
            ids.pop()
        return [TrainingSequence([*ids, self._eos], [False] + [True] * len(ids))]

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
