"""Making the commands' flags from the declarations of the Python options."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

from shardwise.cli.cluster_flags import ClusterFlags
from shardwise.config import CheckpointOptions, ClassOptions, HubOptions, LLMOptions, ModelArgument
from shardwise.declarations import Declaration, declarations, spelling
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.sampling_params import SamplingParams

Model = Annotated[str, typer.Argument(help=declarations(ModelArgument)[0].summary, metavar="MODEL", show_default=False)]
ModelClass = Annotated[str | None, typer.Option(help=declarations(ClassOptions)[0].summary, metavar="NAME")]
ChatTemplate = Annotated[
    str | None,
    typer.Option(help="A chat template to use instead of the model's: a Jinja file, or its text.", metavar="FILE"),
]
Keywords = dict[str, Any]

# A command's parameter of one of these names stands for the flags of these classes.
_FLAG_SETS: dict[str, list[type]] = {
    "sampling": [SamplingParams],
    "described": [ClusterFlags],
    "options": [LLMOptions],
    "weights": [CheckpointOptions],
    "loading": [HubOptions],
}
_METAVARS = {int: "N", float: "X"}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is named after a set of flags by those, and passes it a dict of the given ones.

    A parameter whose type is a dataclass of options is replaced likewise, and is passed an instance.
    """
    own = dict(inspect.signature(command).parameters)
    typed: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    sets = {
        name: [each for options in classes for each in declarations(options) if each.option.flag]
        for name, classes in ({name: [each] for name, each in typed.items()} | _FLAG_SETS).items()
        if own.pop(name, None)
    }

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, flags in sets.items():
            values = [(flag, arguments.pop(flag.name)) for flag in flags]
            arguments[name] = {flag.name: _read(flag, value) for flag, value in values if value is not None}
        command(**arguments | {name: build(**arguments[name]) for name, build in typed.items()})

    added = [_parameter(flag) for flags in sets.values() for flag in flags]
    run.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
    return run


def _parameter(flag: Declaration) -> inspect.Parameter:
    kind: Any = flag.types[0] if flag.types in ([bool], [int], [float]) else str
    text = re.sub(r"`(\w+)`", lambda name: spelling(name[1]), flag.summary).replace("`", "")
    if flag.option.flag == "repeated":
        kind, text = list[str], f"{text} Repeat the flag for each."
    elif flag.default:
        text += f" Default: {flag.default}."
    option = typer.Option(
        spelling(flag.name),
        help=text,
        metavar=flag.option.metavar or _METAVARS.get(kind, "TEXT"),
        rich_help_panel=flag.option.group.value,
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _read(flag: Declaration, value: Any) -> Any:
    with explained(f"{spelling(flag.name)} cannot be {value!r}", InvalidArgument):
        return flag.option.parse(value) if flag.option.parse else value
