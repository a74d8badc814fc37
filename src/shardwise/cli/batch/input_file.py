"""The lines of an input file."""

import reprlib
from collections.abc import Iterator
from pathlib import Path

from shardwise.cli.flags import Keywords
from shardwise.cli.json_lines import JsonLine, read_json_lines
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.inputs.prompts import is_chat
from shardwise.frontend.sampling_params import SamplingParams

_EXAMPLE = '{"id": 1, "prompt": "Hello"}'
_OF_A_CHAT = ("chat_template", "chat_template_kwargs", "tools", "tool_choice")


class Line(JsonLine):
    """One with a fault has no id, so that an id in the output always belongs to the line that first has it."""

    @property
    def id(self) -> str | int | None:
        return None if self.fault else self.content["id"]


def read_lines(path: Path) -> Iterator[Line]:
    for line in read_json_lines(path, _EXAMPLE):
        fault = line.fault
        if not fault and type(line.content.get("id")) not in (str, int):
            fault = f"needs an id that is a string or an integer, as in {_EXAMPLE}."
        yield Line(line.number, line.content, fault)


def arguments_of(line: Line, sampling: Keywords) -> Keywords:
    """For `LLM.agenerate`. The line's options overrule the flags, and a null counts as absent."""
    if line.fault:
        raise InvalidArgument(f"Line {line.number} {line.fault}")
    given = {name: value for name, value in line.content.items() if value is not None and name != "id"}
    # pandas writes 2.0 in a column of integers that has gaps.
    given |= {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
    prompt, messages = given.pop("prompt", None), given.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise InvalidArgument('A line needs "prompt" or "messages", and not both.')
    if messages is None and (not isinstance(prompt, str | list) or is_chat(prompt)):
        raise InvalidArgument(f"prompt must be a string or a list of ids, not {reprlib.repr(prompt)}.")
    if prompt is None and not is_chat(messages):
        raise InvalidArgument(
            f'messages must be a list such as [{{"role": "user", "content": "Hi"}}], not {reprlib.repr(messages)}.'
        )
    if "logit_bias" in given:
        with explained("logit_bias must map token ids to numbers", InvalidArgument):
            given["logit_bias"] = {int(token): bias for token, bias in given["logit_bias"].items()}
    of_chat = {name: given.pop(name) for name in _OF_A_CHAT if name in given}
    return {"prompts": [messages or prompt], "sampling_params": SamplingParams(**sampling | given), **of_chat}
