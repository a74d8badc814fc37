"""Answering the lines of a file that the output does not have yet."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from shardwise.checkpoint.source import ModelSource
from shardwise.cli.batch.ledger import Entry, Ledger
from shardwise.cli.batch.progress import Progress
from shardwise.cli.batch.requests import Line, arguments_of, read_lines
from shardwise.cli.batch.results import Record, Results, open_results
from shardwise.cli.flags import Keywords
from shardwise.engine.completion import Completion
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.llm import LLM

_IN_FLIGHT = 512  # twice the largest step, so that a request is waiting whenever one ends
# The options that make it another model. The rest, such as tp, may change between runs.
_OF_THE_MODEL = ("adapter", "attention", "config_overrides", "quantize", "random_weights", "revision", "tokenizer")


def run_batch(model: str, source: Path, target: Path, options: Keywords, sampling: Keywords) -> None:
    if not source.exists() or source.is_dir():
        raise InvalidArgument(f"--input must be a file of JSON lines, and {source} is none.")
    if target.exists() and target.samefile(source):
        raise InvalidArgument(f"--output is the input file, {source}. Give another.")
    settings = [_identity(model), {name: options[name] for name in _OF_THE_MODEL if name in options}, sampling]
    with open_results(target) as results, closing(Ledger(results.recover(), settings)) as ledger:
        # A pipe can be read only once, so it is checked as it runs.
        states = _survey(source, ledger.entries(read_lines(source))) if source.is_file() else None
        total, entries = None if states is None else states.total(), ledger.entries(read_lines(source))
        if states is None or states["open"]:
            with LLM(model, **options) as llm:
                progress = Progress(total)
                try:
                    asyncio.run(_answer_all(llm, _still_open(entries, progress), sampling, results, progress))
                finally:
                    progress.show(last=True)
        else:
            progress = Progress(total)
            for state in states.elements():
                progress.add_former(state == "failed")
            progress.show(last=True)
    if progress.failed:
        raise ShardwiseError(f'{progress.failed:,} of {progress.done:,} lines failed. See "error" in {target}.')


def _identity(model: str) -> str:
    name = Path(ModelSource.resolve(model))
    return str(name.resolve() if name.is_absolute() else name)


def _survey(source: Path, entries: Iterable[Entry]) -> Counter[str]:
    """Finds an edited input, or a file of another kind, before the model is loaded."""
    states: Counter[str] = Counter()
    first, has_request = None, False
    for entry in entries:
        states[entry.state] += 1
        first, has_request = first or entry.line, has_request or not entry.line.fault
    if first and not has_request:
        raise InvalidArgument(f"{source} holds no request. Line {first.number} {first.fault}")
    return states


def _still_open(entries: Iterable[Entry], progress: Progress) -> Iterator[Entry]:
    for entry in entries:
        if entry.state == "open":
            yield entry
        else:
            progress.add_former(entry.state == "failed")


async def _answer_all(
    llm: LLM, entries: Iterator[Entry], sampling: Keywords, results: Results, progress: Progress
) -> None:
    async def take_turns() -> None:
        for entry in entries:
            answer = await _answer(llm, entry.line, sampling)
            results.append({"id": entry.line.id, **answer, "digest": entry.digest})
            progress.add("error" in answer, sum(len(each["token_ids"]) for each in answer.get("outputs", ())))

    await asyncio.gather(*(take_turns() for _ in range(_IN_FLIGHT)))


async def _answer(llm: LLM, line: Line, sampling: Keywords) -> Record:
    try:
        completions = await llm.agenerate(**arguments_of(line, sampling))
    except ShardwiseError as error:
        llm._client.check_open()  # a rank's death is not the line's fault, so the next run must try it again
        return {"error": str(error)}
    return {"outputs": list(map(_output, completions)), "prompt_tokens": len(completions[0].prompt_token_ids)}


def _output(completion: Completion) -> Record:
    names = ["text", "finish_reason", "token_ids", "logprobs", "prompt_logprobs"]
    names += ["drafted", "accepted"] if completion.drafted else []
    return {name: value for name in names if (value := getattr(completion, name)) is not None}
