"""The commands, and turning errors into one message and an exit status."""

import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Annotated, Any

import typer

from shardwise.cli.strict_parser import Commands, StrictCommand
from shardwise.distributed.caller.spare_ranks import spare_ranks
from shardwise.errors import ShardwiseError
from shardwise.system import no_garbage_collection

_COMMANDS = {  # the module of each, by its panel in the help
    "Run a model": {"generate": "generate", "chat": "generate", "serve": "serve"},
    "Change a model": {"finetune": "finetune.command", "convert": "convert"},
    "Check a model or this machine": {"plan": "plan", "verify": "verify", "bench": "bench", "doctor": "doctor"},
}
_PANELS = {name: panel for panel, commands in _COMMANDS.items() for name in commands}
# Not SHARDWISE_ alone: SHARDWISE_CACHE_DIR is not --cache-dir, and Kubernetes sets SHARDWISE_PORT for such a service.
_VARIABLE_PREFIXES = {"serve": "SHARDWISE_SERVE"}


class _LazyCommands(UserDict[str, Any]):
    """Importing them all and making their flags would take a third as long as a quick start."""

    def __getitem__(self, name: str) -> Any:
        if self.data[name] is None:
            with no_garbage_collection():
                from shardwise.cli.flags import with_flags

                function = getattr(import_module(f"shardwise.cli.{_COMMANDS[_PANELS[name]][name]}"), name)
                alone = typer.Typer(add_completion=False)
                settings = {"auto_envvar_prefix": _VARIABLE_PREFIXES.get(name)}
                declare = alone.command(cls=StrictCommand, rich_help_panel=_PANELS[name], context_settings=settings)
                declare(with_flags(function))
                self.data[name] = typer.main.get_command(alone)
        return self.data[name]


class _Group(Commands):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazyCommands(dict.fromkeys(_PANELS))


app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"shardwise {version('shardwise')}")
        raise typer.Exit


@app.callback()
def shardwise(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Run a Hugging Face model across several devices by tensor parallelism.

    To begin, try: shardwise chat HuggingFaceTB/SmolLM2-135M-Instruct --tp 2
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    is_run = sys.argv[1:2] in (["generate"], ["chat"]) and "torch" not in sys.modules
    if is_run:  # NumPy would start a spinning thread for every core, which takes a tenth of a quick start
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        with spare_ranks(int(is_run)):
            app(prog_name="shardwise")
    except (ShardwiseError, OSError) as error:
        sys.exit(f"Error: {error}")
