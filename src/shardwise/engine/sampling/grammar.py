"""Structured output: each rank works out which of its tokens may come next."""

import copy
import re
from typing import Any

import numpy as np

from shardwise.protocol.grammar_compiler import Grammars
from shardwise.protocol.messages import Grammar
from shardwise.tensors.dtypes import Array

_LONGEST_OPENING = 256  # bytes


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, grammars: Grammars, grammar: Grammar, stop_ids: frozenset[int]) -> None:
        self._grammars, self._grammar, self._ends = grammars, grammar, list(stop_ids)
        reasoning = grammar.reasoning
        self._is_reasoning = reasoning is not None and reasoning.opening is None
        # It runs beside the grammar until the reply's first tokens have told which of them it follows.
        self._reasoning_opening = grammars.matcher(reasoning.opening) if reasoning and reasoning.opening else None
        self._matcher = grammars.matcher(grammar.text) if grammar.opening is None and not self._is_reasoning else None
        self._recent = b""  # of the free text

    @property
    def error(self) -> str:
        return str(self._matcher.get_error()[:500]) if self._matcher else ""

    def copy(self) -> "Constraint":
        other = copy.copy(self)
        other._matcher = None if self._matcher is None else self._matcher.deep_copy()
        other._reasoning_opening = None if self._reasoning_opening is None else self._reasoning_opening.deep_copy()
        return other

    def ruled_out(self, vocab_range: range) -> Array:
        """For each of these tokens."""
        is_bound, matchers = self._grammar.opening is None, (self._matcher, self._reasoning_opening)
        if self._is_reasoning or (self._matcher is None and not is_bound):
            ends = np.zeros(len(vocab_range), bool)
            ends[[each - vocab_range.start for each in self._ends if each in vocab_range]] = (
                is_bound  # the answer is to come
            )
            return ends
        masks = [np.frombuffer(each.compute_bitmask(), np.uint8) for each in matchers if each is not None]
        allowed = np.unpackbits(np.bitwise_or.reduce(masks), bitorder="little")
        allowed = (
            np.pad(allowed, (0, vocab_range.stop - len(allowed))) if vocab_range.stop > len(allowed) else allowed
        )  # a draft's
        if self._matcher is not None and self._matcher.is_accepting():
            allowed[[each for each in self._ends if each < len(allowed)]] = 1
        has_failed = self._matcher is not None and self._matcher.is_error()
        ruled_out: Array = (allowed[vocab_range.start : vocab_range.stop] == 0) | has_failed
        return ruled_out

    def accept(self, token: int) -> None:
        if self._reasoning_opening is not None and self._opens_reasoning(token):
            return
        reasoning, opening = self._grammar.reasoning, self._grammar.opening
        if self._matcher is not None:
            self._matcher.consume_token(token)
            if opening is not None and self._matcher.is_accepting():
                self._matcher, self._recent = None, b""
            return
        self._recent = (self._recent + self._grammars.tokenizer.decode_bytes([token]))[-_LONGEST_OPENING:]
        if self._is_reasoning and reasoning and reasoning.closing in self._recent:
            self._is_reasoning, self._recent = False, self._recent.partition(reasoning.closing)[2]
            if opening is None:
                self._matcher = self._begun(self._recent) or self._begun(b"")
        elif not self._is_reasoning and opening is not None and (found := re.search(opening, self._recent)):
            self._matcher = self._begun(self._recent[found.end() :])
            self._recent = b"\0"  # a call with no marker opens only the text

    def _opens_reasoning(self, token: int) -> bool:
        """Whether the token can only belong to the opening of the reasoning."""
        opening = self._reasoning_opening
        if opening is None or not opening.try_consume_tokens([token]):
            self._reasoning_opening = None
            return False
        if opening.is_accepting():
            self._is_reasoning, self._reasoning_opening, self._matcher, self._recent = True, None, None, b""
        elif self._matcher is not None and not self._matcher.validate_tokens([token]):
            self._matcher = None
        return self._matcher is None and (self._is_reasoning or self._grammar.opening is None)

    def _begun(self, text: bytes) -> Any:
        """A matcher that has read what the last token held beyond a marker, or None if that does not fit."""
        matcher, tokenizer = self._grammars.matcher(self._grammar.text), self._grammars.tokenizer
        return matcher if matcher.consume_tokens(tokenizer.greedy_tokenize(text.decode(errors="ignore"))) else None
