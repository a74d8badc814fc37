"""Building a request's grammar for structured output, and checking it before the ranks use it."""

import copy
import json
import re
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from shardwise.combinations import STRUCTURES
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend import gbnf
from shardwise.frontend.chat.constraints import ReplyGrammar
from shardwise.frontend.grammar_limits import check_schema, compiles_within, may_be_slow
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.protocol import grammar_compiler
from shardwise.protocol.grammar_compiler import KEPT_GRAMMARS, Grammars, import_llguidance, too_complex
from shardwise.protocol.messages import Grammar, GrammarOrder, Vocabulary

# With free whitespace, a model may go on writing it for ever.
_AS_JSON_DUMPS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise each step spells out all the text that is certain, and a{100000000} would stall every request.
_NO_LOOKING_AHEAD = '%llguidance {"no_forcing": true}'
_LONGEST_REGEX = 8192  # its cost grows with the square
_LONGEST_GRAMMAR = 2**18


class GrammarReader:
    """The ranks get the vocabulary when it is first needed, since that takes them a second."""

    def __init__(self, tokenizer: Callable[[str], Any], size: int, send: Callable[[GrammarOrder], None]) -> None:
        self._tokenizer, self._size, self._send = tokenizer, size, send
        self._lock = threading.Lock()
        self._compiles_within = lru_cache(KEPT_GRAMMARS)(compiles_within)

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

    def read(self, params: SamplingParams, reply: ReplyGrammar | None = None) -> Grammar | None:
        """`reply` is given for a chat."""
        name = next((name for name in STRUCTURES if getattr(params, name) is not None), None)
        binds_calls = reply is not None and reply.binds_calls
        if name is None and not binds_calls:
            return None
        grammars = self.prepared()
        with explained(" with ".join(filter(None, [name, "tools" * binds_calls])) + " cannot be used", InvalidArgument):
            rules, opening = reply.rules(name and "answer") if reply else ("start: answer", None)
            text = f"{_NO_LOOKING_AHEAD}\n{rules}" + (f"\nanswer: {_answer_rule(params)}" if name else "")
            if params.grammar is not None:  # beside ours, so that its rules may have any names
                given = {"name": "given", "lark_grammar": _as_lark(params.grammar)}
                text = json.dumps({"grammars": [{"lark_grammar": text}, given]})
            grammar = Grammar(text, grammars.tokenizer.eos_token, opening, reply.free_reasoning if reply else None)
            self._check(grammar)
        return grammar

    def _check(self, grammar: Grammar) -> None:
        if may_be_slow(grammar.text):
            if not self._compiles_within(grammar.text, grammar_compiler.SLOWEST_START / 2):  # under half of the work
                raise too_complex()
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
        return f"/{import_llguidance().regex_to_lark(params.regex, '')}/"
    if params.grammar is not None:
        return "@given"
    # As one lexeme, since a rule takes only 2,000 alternatives.
    return "CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in params.choice or ())


def _as_lark(grammar: str) -> str:
    if len(grammar) > _LONGEST_GRAMMAR:
        raise ValueError(f"it is over the limit of {_LONGEST_GRAMMAR:,} characters")
    if gbnf.is_gbnf(grammar):
        return gbnf.as_lark(grammar)
    if not re.search(r"(?m)^[ \t]*[?!]?start\b", grammar):
        raise ValueError('it must be the text of a grammar, in GBNF (root ::= "a") or in Lark (start: "a")')
    return grammar
