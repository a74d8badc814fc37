"""Declaring an option once, as a field of a dataclass. Checks, signatures, flags and the reference derive from it.

pp: Annotated[int, Option(Group.PARALLELISM, integer(1, 256))] = 1
'''The help. Its first paragraph is also that of the flag.'''
"""

import ast
import inspect
import math
import re
import sys
import textwrap
from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass, fields
from enum import StrEnum
from functools import cache, cached_property, partial, wraps
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, Concatenate, ForwardRef, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords, check_number, check_positive

Check = Callable[[str, Any], Any]  # from an option's name and value to the value to keep
P = ParamSpec("P")
T = TypeVar("T")


class Group(StrEnum):
    """The headings under which options are listed, in order."""

    MODEL = "Model"
    DATA = "Data"
    TRAINING = "Training"
    EVALUATION = "Evaluation"
    TRAINING_MEMORY = "Memory in training"
    PARALLELISM = "Parallelism"
    DEVICES = "Devices"
    PRECISION = "Precision"
    MEMORY = "Memory and KV cache"
    SPECULATION = "Speculative decoding"
    PLAN = "Sharding plan"
    HUB = "Hugging Face Hub"
    XLA = "XLA devices"
    STOPPING = "Length and stopping"
    SAMPLING = "Sampling"
    PENALTIES = "Penalties"
    STRUCTURE = "Structured output"
    BEAMS = "Beam search"
    LOGPROBS = "Log-probabilities"
    CLUSTER = "A cluster to plan for"


@dataclass(frozen=True)
class Option:
    """What a field's type, default and docstring do not say."""

    group: Group
    check: Check | None = None  # a bool or a Literal needs none. None passes where it is the default.
    parse: Callable[[str], Any] | None = None  # reads the flag's text, where the type is not that of a flag
    metavar: str | None = None  # how that text looks
    flag: Literal["once", "repeated", "on_or_off"] | None = "once"


@dataclass(frozen=True)
class Declaration:
    name: str
    annotation: Any
    default: Any  # inspect.Parameter.empty for the positional argument
    option: Option
    owner: type

    @property
    def is_keyword(self) -> bool:
        return self.default is not inspect.Parameter.empty

    @property
    def help(self) -> str:
        """Markdown. Empty in an installation without source files."""
        return _field_docstrings(self.owner.__module__).get((self.owner.__name__, self.name), "")

    @property
    def summary(self) -> str:
        return self.help.partition("\n\n")[0].replace("\n", " ")

    @property
    def types(self) -> list[Any]:
        """The members of a union, without None."""
        is_union = get_origin(self.annotation) in (Union, UnionType)
        return [each for each in (get_args(self.annotation) if is_union else [self.annotation]) if each is not NoneType]

    @property
    def type_name(self) -> str:
        """As it would be written in source."""
        names = [
            each.__forward_arg__ if isinstance(each, ForwardRef) else inspect.formatannotation(each)
            for each in self.types
        ]
        names += ["None"] * (NoneType in get_args(self.annotation))
        return re.sub(r"(collections\.abc|typing)\.", "", " | ".join(names))

    @cached_property
    def check(self) -> Check | None:
        """The option's own, or else that of a bool or a Literal."""
        [kind, *others] = self.types
        if self.option.check or others:
            return self.option.check
        if get_origin(kind) is Literal:
            return one_of(get_args(kind))
        return one_of((True, False)) if kind is bool else None


@cache
def declarations(options: Any) -> tuple[Declaration, ...]:
    """The fields of a dataclass of options, by group."""
    found = []
    for field in fields(options):
        annotation, option = get_args(field.type)
        owner = next(each for each in reversed(options.__mro__) if field.name in inspect.get_annotations(each))
        default = inspect.Parameter.empty if field.default is MISSING else field.default
        found.append(Declaration(field.name, annotation, default, option, owner))
    return tuple(sorted(found, key=lambda each: (each.is_keyword, list(Group).index(each.option.group))))


def keywords_of(options: Any) -> list[str]:
    return [each.name for each in declarations(options) if each.is_keyword]


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_fields(options: Any, shown: Callable[[str], str] = str) -> None:
    """Runs each field's own check, and keeps what it returns. `shown` gives a field's name in errors."""
    values = vars(options)  # the dataclass may be frozen
    for each in declarations(options.__class__):
        if each.check and values[each.name] is not each.default:
            values[each.name] = each.check(shown(each.name), values[each.name])


def takes(arguments: Callable[P, object]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Gives `function(model, **options)` the signature of a dataclass, for type checkers, `inspect` and `help`.

    Unknown keywords are refused with a hint.
    """
    return partial(_with_arguments, arguments, [])


def method_takes(arguments: Callable[P, object]) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """`takes`, for a method."""
    return partial(_with_arguments, arguments, [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)])


def documented(options: type[T]) -> type[T]:
    """Shows the fields of a dataclass that users call themselves in its signature and docstring."""
    options.__signature__ = inspect.Signature(_parameters(options))  # type: ignore[attr-defined]
    options.__doc__ = _with_args_section(options, options.__doc__)
    return options


def _with_arguments(arguments: Any, first: list[inspect.Parameter], function: Callable[..., T]) -> Callable[..., T]:
    positional = declarations(arguments)[0].name

    @wraps(function)
    def checking(*args: Any, **given: Any) -> T:
        check_keywords((name for name in given if name != positional), keywords_of(arguments))
        return function(*args, **given)

    vars(checking)["__signature__"] = inspect.signature(function).replace(parameters=first + _parameters(arguments))
    checking.__doc__ = _with_args_section(arguments, function.__doc__)
    return checking


def _parameters(options: Any) -> list[inspect.Parameter]:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [
        inspect.Parameter(each.name, kinds[each.is_keyword], default=each.default, annotation=each.type_name)
        for each in declarations(options)
    ]


def _with_args_section(options: Any, docstring: str | None) -> str:
    """It goes before the other sections."""
    entries = (f"{each.name}: {' '.join(each.help.split())}" for each in declarations(options))
    section = "\n".join(textwrap.fill(each, 112, initial_indent=" " * 4, subsequent_indent=" " * 8) for each in entries)
    paragraphs = inspect.cleandoc(docstring or "").split("\n\n")
    place = next((i for i, each in enumerate(paragraphs) if each.partition(":\n")[0].isalpha()), len(paragraphs))
    return "\n\n".join([*paragraphs[:place], f"Args:\n{section}", *paragraphs[place:]])


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Editors show these, but Python does not keep them."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except OSError:
        return {}
    found = {}
    for owner in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for pair in pairwise(owner.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[owner.name, name] = inspect.cleandoc(text)
    return found


def integer(low: float = -math.inf, high: float = math.inf) -> Check:
    return partial(check_integer, low=low, high=high)


def number(low: float = -math.inf, high: float = math.inf) -> Check:
    return partial(check_number, low=low, high=high)


def positive(high: float = math.inf) -> Check:
    return partial(check_positive, high=high)


def one_of(choices: Collection[Any]) -> Check:
    return partial(check_choice, choices=choices)


def instance_of(kind: Any, described: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise InvalidArgument(f"{name} must be {described}, not {value!r}.")
        return value

    return check


def comma_separated(kind: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [kind(item.strip()) for item in text.split(",")]
