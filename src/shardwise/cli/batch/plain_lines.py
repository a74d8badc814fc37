"""Answering lines in shardwise's own form."""

import json
import reprlib

from shardwise.cli.batch.input_file import Line
from shardwise.cli.batch.output_file import Answer, Record
from shardwise.cli.flags import Keywords
from shardwise.declarations import keywords_of
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.frontend.inputs.prompts import is_chat
from shardwise.frontend.llm import LLM, engine_of
from shardwise.frontend.outputs import Completion
from shardwise.frontend.sampling_params import SamplingParams
from shardwise.option_hints import synonym_among, typo_among

_OF_A_CHAT = ("chat_template", "chat_template_kwargs", "tools", "tool_choice")
_OPTIONS = frozenset([*keywords_of(SamplingParams), *_OF_A_CHAT, "adapter"])
_READ = _OPTIONS | {"id", "prompt", "messages"}
_WRITTEN = ("outputs", "prompt_tokens", "error")
# Other tools' options. To copy one to the output as data would be to ignore it.
_NOT_DATA = frozenset(
    {"best_of", "continue_final_message", "do_sample", "enable_thinking", "extra_body", "functions"}
    | {"lora_request", "parallel_tool_calls", "reasoning_effort", "response_format", "sampling_params"}
    | {"structured_outputs", "typical_p"}
)
_USUAL_COLUMNS = ("choices", "seeds", "tool")  # of data sets, and close to an option's name


class PlainLines:
    def __init__(self, model: str, options: Keywords, sampling: Keywords) -> None:
        self._llm, self._sampling = LLM(model, **options), sampling

    def close(self) -> None:
        self._llm.close()

    async def answer(self, line: Line) -> Answer:
        head = {"id": line.id} | ({} if line.has_id or line.fault else {"line": line.number})
        fields = {} if line.fault else line.content
        extra = {name: each for name, each in fields.items() if name not in _READ}
        try:
            completions = await self._llm.agenerate(**self._arguments(line))
        except ShardwiseError as error:
            # A rank's death is not the line's fault, so the next run must try it again.
            engine_of(self._llm).client.check_open()
            return Answer(head | {"error": str(error)}, extra, _WRITTEN)
        result = {"outputs": list(map(_output, completions)), "prompt_tokens": len(completions[0].prompt_token_ids)}
        return Answer(head | result, extra, _WRITTEN, sum(len(each.token_ids) for each in completions))

    def _arguments(self, line: Line) -> Keywords:
        """For `LLM.agenerate`. The line's options overrule the flags, and a null counts as absent."""
        if line.fault:
            raise InvalidArgument(f"Line {line.number} {line.fault}")
        fields = {name: value for name, value in line.content.items() if value is not None}
        for name in sorted(fields.keys() - _READ):
            _check_is_data(name)
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if (prompt is None) == (messages is None):
            raise InvalidArgument('A line needs "prompt" or "messages", and not both.')
        if messages is None and (not isinstance(prompt, str | list) or is_chat(prompt)):
            raise InvalidArgument(f"prompt must be a string or a list of ids, not {reprlib.repr(prompt)}.")
        if prompt is None and not is_chat(messages):
            raise InvalidArgument(
                f'messages must be a list such as [{{"role": "user", "content": "Hi"}}], not {reprlib.repr(messages)}.'
            )
        given = {name: value for name, value in fields.items() if name in _OPTIONS}
        # pandas writes 2.0 in a column of integers that has gaps.
        given |= {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
        if "logit_bias" in given:
            with explained("logit_bias must map token ids to numbers", InvalidArgument):
                given["logit_bias"] = {int(token): bias for token, bias in given["logit_bias"].items()}
        if isinstance(given.get("tools"), str):  # as data sets keep them, since their schemas differ from row to row
            with explained("tools must be a list, or its JSON", InvalidArgument):
                given["tools"] = json.loads(given["tools"])
        if (adapter := given.pop("adapter", None)) not in [None, *engine_of(self._llm).adapters.by_name]:
            raise InvalidArgument(f"adapter is {reprlib.repr(adapter)}, which no --adapters NAME=PLACE names.")
        of_chat = {name: given.pop(name) for name in _OF_A_CHAT if name in given}
        params = SamplingParams(**self._sampling | given)
        return {"prompts": [messages or prompt], "sampling_params": params, "adapter": adapter, **of_chat}


def _check_is_data(name: str) -> None:
    meant = None if name in _USUAL_COLUMNS else synonym_among(name, _OPTIONS) or typo_among(name, _OPTIONS)
    if meant or name in _NOT_DATA:
        advice = f"Use {meant!r}" if meant else "Remove it"
        raise InvalidArgument(f"{name!r} is not an option of a line. {advice}, or rename it if it is only data.")


def _output(completion: Completion) -> Record:
    names = ["text", "finish_reason", "token_ids", "logprobs", "prompt_logprobs"]
    names += ["drafted", "accepted"] if completion.drafted else []
    names += [name for name in ("reasoning", "tool_calls") if getattr(completion, name)]
    return {name: value for name in names if (value := getattr(completion, name)) is not None}
