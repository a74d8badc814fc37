"""The commands, and turning errors into one message and an exit status."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from shardwise.cli.bench import bench
from shardwise.cli.convert import convert
from shardwise.cli.doctor import doctor
from shardwise.cli.finetune.command import finetune
from shardwise.cli.flags import with_flags
from shardwise.cli.generate import chat, generate
from shardwise.cli.plan import plan
from shardwise.cli.serve import serve
from shardwise.cli.strict_parser import Commands, StrictCommand
from shardwise.cli.verify import verify
from shardwise.errors import ShardwiseError

app = typer.Typer(cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Run a model": [generate, chat, serve],
    "Change a model": [finetune, convert],
    "Check a model or this machine": [plan, verify, bench, doctor],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(cls=StrictCommand, rich_help_panel=panel)(with_flags(command))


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
    try:
        app(prog_name="shardwise")
    except (ShardwiseError, OSError) as error:
        sys.exit(f"Error: {error}")
