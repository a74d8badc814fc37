"""Making the commands' flags from the declarations of the Python options."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

from shardwise.cli.cluster_flags import ClusterFlags
from shardwise.config import CheckpointOptions, ClassOptions, HubOptions, LLMOptions, ModelArgument
from shardwise.declarations import Declaration, declarations, spelling
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.sampling_params import SamplingParams


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def flag(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    """One that only a command has."""
    return typer.Option(*names, metavar=metavar, help=text, **settings)


Model = Annotated[str, argument("MODEL", declarations(ModelArgument)[0].summary)]
UnquantizedModel = Annotated[
    str, argument("MODEL", 'An unquantized model on the Hugging Face Hub ("owner/name") or in a local folder.')
]
ModelClass = Annotated[str | None, flag("NAME", declarations(ClassOptions)[0].summary)]
ChatTemplate = Annotated[
    str | None, flag("FILE", "A chat template to use instead of the model's: a Jinja file, or its text.")
]
Adapters = Annotated[
    list[str] | None,
    flag("NAME=PLACE", "A LoRA adapter's name in requests, and its folder or Hub name. Repeat the flag for each."),
]
Keywords = dict[str, Any]

# A command's parameter of one of these names stands for the flags of its class.
_FLAG_SETS: dict[str, type] = {
    "sampling": SamplingParams,
    "described": ClusterFlags,
    "options": LLMOptions,
    "weights": CheckpointOptions,
    "loading": HubOptions,
}
_METAVARS = {int: "N", float: "X"}


def read_adapters(flags: Iterable[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for each in flags:
        name, _, place = each.partition("=")
        if not name or not place:
            raise InvalidArgument(f"--adapters takes a name and a place, such as sql=./sql-lora, not {each!r}.")
        if adapters.setdefault(name, place) != place:
            raise InvalidArgument(f"--adapters has two adapters named {name!r}. Give each its own name.")
    return adapters


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is named after a set of flags by those, and passes it a dict of the given ones.

    A parameter whose type is a dataclass of options is replaced likewise, and is passed an instance.
    """
    own = inspect.signature(command).parameters
    classes = {name: _FLAG_SETS.get(name, each.annotation) for name, each in own.items()}
    sets = {name: declarations(each) for name, each in classes.items() if is_dataclass(each)}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, flags in sets.items():
            values = [(each, arguments.pop(each.name)) for each in flags if each.option.flag]
            given = {each.name: _read(each, value) for each, value in values if value is not None}
            arguments[name] = given if name in _FLAG_SETS else classes[name](**given)
        command(**arguments)

    kept = [each for name, each in own.items() if name not in sets]
    added = [_parameter(each) for flags in sets.values() for each in flags if each.option.flag]
    run.__signature__ = inspect.Signature(kept + added)  # type: ignore[attr-defined]
    return run


def _parameter(declared: Declaration) -> inspect.Parameter:
    kind: Any = declared.types[0] if declared.types in ([bool], [int], [float]) else str
    text = re.sub(r"`(\w+)`", lambda name: spelling(name[1]), declared.summary).replace("`", "")
    if declared.option.flag == "repeated":
        kind, text = list[str], f"{text} Repeat the flag for each."
    elif declared.default:
        text += f" Default: {declared.default}."
    name = spelling(declared.name)
    option = typer.Option(
        f"{name}/--no-{name[2:]}" if declared.option.flag == "on_or_off" else name,
        help=text,
        metavar=declared.option.metavar or _METAVARS.get(kind, "TEXT"),
        rich_help_panel=declared.option.group.value,
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _read(declared: Declaration, value: Any) -> Any:
    with explained(f"{spelling(declared.name)} cannot be {value!r}", InvalidArgument):
        return declared.option.parse(value) if declared.option.parse else value
