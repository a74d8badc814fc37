"""Rendering a chat template with jinja2 alone, in the environment that transformers gives it."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _GenerationTag(Extension):
    """It marks the assistant's text for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _public(name: object) -> None:
    """Python calls some attributes by itself, outside the sandbox."""
    if str(name).startswith("_"):
        raise SecurityError(f"A chat template cannot set {name!r} on a namespace.")


class _Namespace(Namespace):
    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        _public(name)
        super().__setitem__(name, value)


class _Dict:
    """Keeps the class itself, with its unbound methods, from the template."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(x, sort_keys=sort_keys, separators=separators, indent=indent, ensure_ascii=ensure_ascii)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


@lru_cache(16)
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        extensions=["jinja2.ext.loopcontrols", _GenerationTag], lstrip_blocks=True, trim_blocks=True
    )
    environment.filters.update(tojson=_to_json)
    environment.globals.update(dict=_Dict(), namespace=_Namespace, raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)


def features_of(template: jinja2.Template) -> object:
    """All that its environment offers. Environments with the same syntax share a lexer."""
    own = template.environment
    tags = {tag for extension in own.iter_extensions() for tag in extension.tags}
    return type(own).__name__, own.lexer, own.undefined, tags, set(own.filters), set(own.tests), set(own.globals)
