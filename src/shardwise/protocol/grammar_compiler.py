"""Compiling grammars with llguidance. The caller tries each out, and the ranks then match tokens against it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from shardwise.errors import ShardwiseError, explained, install_advice
from shardwise.protocol.messages import Vocabulary

KEPT_GRAMMARS = 16  # compiled; the samples of a prompt, a batch, or an agent's turns share one
SLOWEST_START = 1.0  # CPU seconds, which every rank spends too
# llguidance's own limits end a text in the middle at 500 optional keys. These suit whatever passes the checks here.
PARSER_LIMITS = {"max_items_in_row": 50_000, "step_max_items": 500_000, "verbose_errors": False}


def import_llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ShardwiseError(f"Structured output needs llguidance. {install_advice('server')}") from None
    return llguidance


class Grammars:
    """Of one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._library = import_llguidance()
        with explained("Structured output cannot use this tokenizer"):
            self.tokenizer = self._library.LLTokenizer(vocabulary.tokenizer, vocabulary.size, vocabulary.eos)
        self._compiling = lru_cache(KEPT_GRAMMARS)(partial(_start_compiling, self.tokenizer))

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
            if time.thread_time() - started > SLOWEST_START:
                raise too_complex()
            if token in (-1, self.tokenizer.eos_token) or not matcher.consume_token(token):
                return


def _start_compiling(tokenizer: Any, text: str) -> Future[tuple[Any, float]]:
    """A matcher, and the CPU seconds that it took. llguidance releases the GIL for them."""

    def compiled() -> tuple[Any, float]:
        started, limits = time.thread_time(), import_llguidance().LLParserLimits(**PARSER_LIMITS)
        return import_llguidance().LLMatcher(tokenizer, text, log_level=0, limits=limits), time.thread_time() - started

    thread = ThreadPoolExecutor(1, "shardwise")
    future = thread.submit(compiled)
    thread.shutdown(wait=False)
    return future


def too_complex() -> ValueError:
    return ValueError(f"it is too complex, since its start takes over {SLOWEST_START:g} s")
