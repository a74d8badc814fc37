"""Translating llama.cpp's GBNF into llguidance's Lark.

llguidance parses it. Its own translation is not used, because that makes a lexeme of each rule that it can, and a
lexeme is greedy: after `name ::= [a-z]+`, the "s" of `name "s"` could never come. GBNF has no lexer.
"""

import json
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.DOTALL)
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    return bool(re.match(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=", text))


def as_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser

    rules = GrammarParser().parse(_ESCAPE.sub(_without_unicode_escape, text))
    uses = {name: set(_names_in(rule)) for name, rule in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    # Without recursion, the whole grammar is one lexeme, which is faster. With it, each character is one.
    try:
        TopologicalSorter(uses).prepare()
        prefix = "R"
    except CycleError:
        prefix = "r"
    names = {name: f"{prefix}{index}" for index, name in enumerate(rules)}
    lines = (f"{names[name]}: {_written(rule.alternatives, names)}" for name, rule in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _without_unicode_escape(found: re.Match[str]) -> str:
    """llguidance's parser drops their leading zeros."""
    if not (digits := found[1] or found[2]):
        return found[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else f"\\x{code:02x}"


def _names_in(node: Any) -> Iterator[str]:
    for child in node.children():
        yield from [child.name] if hasattr(child, "name") else _names_in(child)


def _written(node: Any, names: Mapping[str, str]) -> str:
    parts = [_written(each, names) for each in node.children()]
    match type(node).__name__:
        case "RuleRefNode":
            return names[node.name]
        case "RegexNode":
            return "/(?s:.)/" if node.rx == "." else str(node)
        case "RepetitionNode" if node.max_times == 0:
            parts = []
        case "RepetitionNode":
            return f"({parts[0]}){{{node.min_times},{'' if node.max_times is None else node.max_times}}}"
        case "AlternativeNode":
            return parts[0] if len(parts) == 1 else f"({' | '.join(parts)})"
        case "LiteralNode":
            parts = [json.dumps(_unescaped(each), ensure_ascii=False) for each in _CHARACTER.findall(node.value)]
    return " ".join(parts) or '""'


def _unescaped(character: str) -> str:
    if character.startswith("\\x"):
        return chr(int(character[2:], 16))
    return _CONTROLS.get(character[1], character[1]) if len(character) == 2 else character
