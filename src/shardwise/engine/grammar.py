"""Structured output. The caller checks a grammar, and each rank works out which of its tokens may come next."""

import copy
import json
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.checkpoint.dtypes import Array
from shardwise.engine.grammar_limits import PARSER_LIMITS, check_schema, compiles_within, may_be_slow
from shardwise.engine.messages import Grammar, GrammarOrder, Vocabulary
from shardwise.engine.params import STRUCTURES, SamplingParams
from shardwise.errors import InvalidArgument, ShardwiseError, explained, install_advice

if TYPE_CHECKING:
    from shardwise.engine.chat.constraints import ReplyGrammar

# With free whitespace, a model may go on writing it for ever.
_AS_JSON_DUMPS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise each step spells out all the text that is certain, and a{100000000} would stall every request.
_NO_LOOKING_AHEAD = '%llguidance {"no_forcing": true}'
_LONGEST_OPENING = 256  # bytes
_LONGEST_REGEX = 8192  # its cost grows with the square
_KEPT_GRAMMARS = 16  # compiled; the samples of a prompt, a batch, or an agent's turns share one
_SLOWEST_START = 1.0  # CPU seconds, which every rank spends too


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ShardwiseError(f"json_schema, regex and choice need llguidance. {install_advice('server')}") from None
    return llguidance


class Grammars:
    """Of one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._library = _llguidance()
        with explained("Structured output cannot use this tokenizer"):
            self.tokenizer = self._library.LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.eos)
        self._compiling = lru_cache(_KEPT_GRAMMARS)(partial(_start_compiling, self.tokenizer))

    def compile_ahead(self, text: str) -> None:
        """In the background, so that a rank's steps go on meanwhile."""
        self._compiling(text)

    def matcher(self, text: str) -> Any:
        return self._compiling(text).result()[0].deep_copy()

    def try_out(self, text: str) -> None:
        """Raises if its first tokens fail, or take too long."""
        matcher, seconds = self._compiling(text).result()
        started, matcher = time.thread_time() - seconds, matcher.deep_copy()
        for _ in range(4):
            token = matcher.compute_logit_bias().find(200)
            if matcher.is_error():
                raise ValueError(matcher.get_error().partition("<backtrace>")[0][:500])
            if time.thread_time() - started > _SLOWEST_START:
                raise _too_complex()
            if token in (-1, self.tokenizer.eos_token) or not matcher.consume_token(token):
                return


def _start_compiling(tokenizer: Any, text: str) -> Future[tuple[Any, float]]:
    """A matcher, and the CPU seconds that it took. llguidance releases the GIL for them."""

    def compiled() -> tuple[Any, float]:
        started, limits = time.thread_time(), _llguidance().LLParserLimits(**PARSER_LIMITS)
        return _llguidance().LLMatcher(tokenizer, text, log_level=0, limits=limits), time.thread_time() - started

    thread = ThreadPoolExecutor(1, "shardwise")
    future = thread.submit(compiled)
    thread.shutdown(wait=False)
    return future


def _too_complex() -> ValueError:
    return ValueError(f"it is too complex, since its start takes over {_SLOWEST_START:g} s")


class GrammarReader:
    """In the caller. The ranks get the vocabulary when it is first needed, since that takes them a second."""

    def __init__(self, tokenizer: Callable[[str], Any], size: int, send: Callable[[GrammarOrder], None]) -> None:
        self._tokenizer, self._size, self._send = tokenizer, size, send
        self._lock = threading.Lock()
        self._compiles_within = lru_cache(_KEPT_GRAMMARS)(compiles_within)

    @cached_property
    def _grammars(self) -> Grammars:
        tokenizer = self._tokenizer("Structured output")
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            raise InvalidArgument("Structured output needs a fast tokenizer that has an end-of-sequence token.")
        plain = copy.copy(tokenizer.backend_tokenizer)
        plain.no_padding()
        plain.no_truncation()
        vocabulary = Vocabulary(plain.to_str(), max(self._size, len(tokenizer)), tokenizer.eos_token_id)
        grammars = Grammars(vocabulary)
        self._send(vocabulary)
        return grammars

    def prepared(self) -> Grammars:
        with self._lock:
            return self._grammars

    def read(self, params: SamplingParams, reply: "ReplyGrammar | None" = None) -> Grammar | None:
        """`reply` is given for a chat."""
        name = next((name for name in STRUCTURES if getattr(params, name) is not None), None)
        binds_calls = reply is not None and reply.binds_calls
        if name is None and not binds_calls:
            return None
        grammars = self.prepared()
        with explained(" with ".join(filter(None, [name, "tools" * binds_calls])) + " cannot be used", InvalidArgument):
            rules, opening = reply.rules(name and "answer") if reply else ("start: answer", None)
            text = f"{_NO_LOOKING_AHEAD}\n{rules}" + (f"\nanswer: {_answer_rule(params)}" if name else "")
            grammar = Grammar(text, grammars.tokenizer.eos_token, opening, reply.thought if reply else None)
            self._check(grammar)
        return grammar

    def _check(self, grammar: Grammar) -> None:
        if may_be_slow(grammar.text):
            if not self._compiles_within(grammar.text, _SLOWEST_START / 2):  # that is under half of the work
                raise _too_complex()
            self._send(grammar)  # the ranks compile it while this process does
        self.prepared().try_out(grammar.text)


def _answer_rule(params: SamplingParams) -> str:
    if params.json_schema is not None:
        schema = json.loads(str(params.json_schema))
        check_schema(schema)
        schema["x-guidance"] = _AS_JSON_DUMPS | schema.get("x-guidance", {})
        return f"%json {json.dumps(schema)}"
    if params.regex is not None:
        if len(params.regex) > _LONGEST_REGEX:
            raise ValueError(f"it is over the limit of {_LONGEST_REGEX:,} characters")
        return f"/{_llguidance().regex_to_lark(params.regex, '')}/"
    # As one lexeme, since a rule takes only 2,000 alternatives.
    return "CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in params.choice or ())


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, grammars: Grammars, grammar: Grammar, stop_ids: frozenset[int]) -> None:
        self._grammars, self._grammar, self._ends = grammars, grammar, list(stop_ids)
        thought = grammar.thought
        self._is_thinking = thought is not None and thought.opening is None
        # It runs beside the grammar until the reply's first tokens have told which of them it follows.
        self._thought_opening = grammars.matcher(thought.opening) if thought and thought.opening else None
        self._matcher = grammars.matcher(grammar.text) if grammar.opening is None and not self._is_thinking else None
        self._recent = b""  # of the free text

    @property
    def error(self) -> str:
        return str(self._matcher.get_error()[:500]) if self._matcher else ""

    def copy(self) -> "Constraint":
        other = copy.copy(self)
        other._matcher = None if self._matcher is None else self._matcher.deep_copy()
        other._thought_opening = None if self._thought_opening is None else self._thought_opening.deep_copy()
        return other

    def ruled_out(self, words: range) -> Array:
        """For each of these tokens."""
        is_bound, matchers = self._grammar.opening is None, (self._matcher, self._thought_opening)
        if self._is_thinking or (self._matcher is None and not is_bound):
            ends = np.zeros(len(words), bool)
            ends[[each - words.start for each in self._ends if each in words]] = is_bound  # the answer is to come
            return ends
        masks = [np.frombuffer(each.compute_bitmask(), np.uint8) for each in matchers if each is not None]
        allowed = np.unpackbits(np.bitwise_or.reduce(masks), bitorder="little")
        allowed = np.pad(allowed, (0, words.stop - len(allowed))) if words.stop > len(allowed) else allowed  # a draft's
        if self._matcher is not None and self._matcher.is_accepting():
            allowed[[each for each in self._ends if each < len(allowed)]] = 1
        has_failed = self._matcher is not None and self._matcher.is_error()
        ruled_out: Array = (allowed[words.start : words.stop] == 0) | has_failed
        return ruled_out

    def accept(self, token: int) -> None:
        if self._thought_opening is not None and self._opens_thought(token):
            return
        thought, opening = self._grammar.thought, self._grammar.opening
        if self._matcher is not None:
            self._matcher.consume_token(token)
            if opening is not None and self._matcher.is_accepting():
                self._matcher, self._recent = None, b""
            return
        self._recent = (self._recent + self._grammars.tokenizer.decode_bytes([token]))[-_LONGEST_OPENING:]
        if self._is_thinking and thought and thought.closing in self._recent:
            self._is_thinking, self._recent = False, self._recent.partition(thought.closing)[2]
            if opening is None:
                self._matcher = self._begun(self._recent) or self._begun(b"")
        elif not self._is_thinking and opening is not None and (found := re.search(opening, self._recent)):
            self._matcher = self._begun(self._recent[found.end() :])
            self._recent = b"\0"  # a call with no marker opens only the text

    def _opens_thought(self, token: int) -> bool:
        """Whether the token can only belong to a thought's opening."""
        opening = self._thought_opening
        if opening is None or not opening.try_consume_tokens([token]):
            self._thought_opening = None
            return False
        if opening.is_accepting():
            self._is_thinking, self._thought_opening, self._matcher, self._recent = True, None, None, b""
        elif self._matcher is not None and not self._matcher.validate_tokens([token]):
            self._matcher = None
        return self._matcher is None and (self._is_thinking or self._grammar.opening is None)

    def _begun(self, text: bytes) -> Any:
        """A matcher that has read what the last token held beyond a marker, or None if that does not fit."""
        matcher, tokenizer = self._grammars.matcher(self._grammar.text), self._grammars.tokenizer
        return matcher if matcher.consume_tokens(tokenizer.greedy_tokenize(text.decode(errors="ignore"))) else None
