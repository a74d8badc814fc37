"""The commands, and turning errors into one message and an exit status."""

import io
import sys

import typer

from shardwise.cli.bench import bench
from shardwise.cli.convert import convert
from shardwise.cli.doctor import doctor
from shardwise.cli.finetune.command import finetune
from shardwise.cli.flags import with_flags
from shardwise.cli.generate import chat, generate
from shardwise.cli.plan import plan
from shardwise.cli.serve import serve
from shardwise.cli.strict_parser import StrictCommand
from shardwise.cli.verify import verify
from shardwise.errors import ShardwiseError

app = typer.Typer(
    help="Run a Hugging Face model across several devices by tensor parallelism.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, finetune, plan, convert, verify, bench, doctor):
    app.command(cls=StrictCommand)(with_flags(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="shardwise")
    except (ShardwiseError, OSError) as error:
        sys.exit(f"Error: {error}")
