"""`shardwise generate` and `shardwise chat`."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwise.cli.flags import Adapters, ChatTemplate, Keywords, Model, argument, flag, read_adapters
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.chat.template import read_template
from shardwise.frontend.llm import LLM
from shardwise.frontend.outputs import Completion, join
from shardwise.frontend.sampling_params import SamplingParams

_COMMANDS = "/bye ends the chat, /clear forgets it, and /system TEXT sets the system message."


def generate(
    model: Model,
    prompt: Annotated[str, argument("PROMPT", "The text to continue. By default, standard input.")] = "-",
    source: Annotated[
        Path | None,
        flag(
            "FILE",
            'Batch generation: a JSONL file with a "prompt" or "messages" on each line, or a batch file for OpenAI.',
            "--input",
        ),
    ] = None,
    target: Annotated[
        Path | None,
        flag(
            "FILE",
            "The JSONL file that the results of --input are appended to. A rerun skips those that it has.",
            "--output",
        ),
    ] = None,
    adapters: Adapters = None,
    *,
    sampling: Keywords,
    options: Keywords,
) -> None:
    """Continue a prompt and print the new text, or answer a file of requests.

    Example: shardwise generate HuggingFaceTB/SmolLM2-135M-Instruct "Paris is" --max-tokens 20
    """
    params = SamplingParams(**sampling)
    if source or target:
        if not (source and target) or prompt != "-":
            raise InvalidArgument("--input and --output go together, and take the place of the prompt.")
        from shardwise.cli.batch.runner import run_batch

        named = {"adapters": read_adapters(adapters)} if adapters else {}
        run_batch(model, source, target, options | named, sampling)
        return
    if adapters:
        raise InvalidArgument("The lines of --input choose among --adapters. For one prompt, use --adapter.")
    if prompt == "-":
        if sys.stdin.isatty():
            typer.echo("Type the prompt, then Ctrl-D.", err=True)
        # The line end that echo or an editor adds is not part of the prompt.
        prompt = "".join(_input_lines()).removesuffix("\n")
    shown: list[Completion] = []
    with LLM(model, **options) as llm:
        _show(llm.stream(prompt, params) if params.num_beams == 1 else llm.generate(prompt, params), shown)
    if len(shown) == 1 and not shown[0].text and shown[0].finish_reason == "stop":
        typer.echo("The model stopped without adding any text. To ask it a question, use `shardwise chat`.", err=True)


def chat(
    model: Model,
    system: Annotated[str | None, flag("TEXT", "A system message to begin the chat with.")] = None,
    chat_template: ChatTemplate = None,
    *,
    sampling: Keywords,
    options: Keywords,
) -> None:
    """Chat with a model in the terminal.

    Ctrl-C cuts a reply short, and Ctrl-D ends the chat. Reasoning goes to standard error.
    /bye also ends the chat, /clear forgets it, and /system TEXT sets the system message.
    """
    params = SamplingParams(**sampling)
    chat_template = None if chat_template is None else read_template(chat_template)  # before the model loads
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    with LLM(model, **options) as llm:
        for line in _typed_lines() if sys.stdin.isatty() else _input_lines():
            if line.strip() in ("/bye", "/exit", "/quit"):
                return
            if not line.strip() or _obey(line.strip(), messages):
                continue
            messages.append({"role": "user", "content": line.removesuffix("\n")})
            reply: list[Completion] = []
            try:
                if params.num_beams == 1:
                    _show(llm.stream(messages, params, chat_template=chat_template), reply)
                else:
                    _show([llm.chat(messages, params, chat_template=chat_template)], reply)
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                print()
            except InvalidArgument as error:  # such as a full context, which /clear mends
                if not sys.stdin.isatty():
                    raise
                typer.echo(f"{error}\n{_COMMANDS}", err=True)
                messages.pop()
                continue
            messages.append(join(reply).message if reply else {"role": "assistant", "content": ""})


def _obey(line: str, messages: list[dict[str, Any]]) -> bool:
    """Whether the line is a command. A longer one that begins with a slash, as a path does, is for the model."""
    command, *text = line.split(maxsplit=1)
    systems = int(bool(messages) and messages[0]["role"] == "system")
    if command == "/system":
        messages[:systems] = [{"role": "system", "content": each} for each in text]
        said = "The system message is set." if text else "There is no system message now."
    elif line == "/clear":
        del messages[systems:]
        said = "The chat is cleared."
    elif command in ("/bye", "/clear") or re.fullmatch(r"/(\w*|\?)", line):
        said = _COMMANDS
    else:
        return False
    typer.echo(said, err=True)
    return True


def _input_lines() -> Iterator[str]:
    with (
        explained("Standard input is not UTF-8 text", InvalidArgument),
        open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines,
    ):
        yield from lines


def _typed_lines() -> Iterator[str]:
    typer.echo(_COMMANDS, err=True)
    while True:
        typer.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        yield line


def _show(stream: Iterable[Completion], shown: list[Completion]) -> None:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    is_reasoning = False
    times = [time.perf_counter()]
    for piece in stream:
        if piece.reasoning:
            typer.secho(piece.reasoning, nl=False, err=True, dim=True)
        is_reasoning |= bool(piece.reasoning)
        if is_reasoning and piece.text:
            typer.echo(err=True)
            is_reasoning = False
        print(piece.text, end="", flush=True)
        shown.append(piece)
        times.append(time.perf_counter())
    print(flush=True)
    if len(times) > 2:
        speed = (len(times) - 2) / (times[-1] - times[1])
        typer.echo(f"[{len(shown)} tokens; first after {times[1] - times[0]:.2f} s, then {speed:.1f}/s]", err=True)
