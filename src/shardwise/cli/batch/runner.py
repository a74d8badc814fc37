"""Answering the lines of a file that the output does not have yet."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from shardwise.checkpoint.digests import FileState
from shardwise.checkpoint.source import ModelSource
from shardwise.cli.batch.input_file import Line, arguments_of, read_lines
from shardwise.cli.batch.output_file import OutputFile, Record, open_output
from shardwise.cli.batch.progress import Progress
from shardwise.cli.batch.resume_index import IndexedLine, ResumeIndex, digest_of
from shardwise.cli.flags import Keywords
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.frontend.llm import LLM, engine_of
from shardwise.frontend.model_identity import Snapshot, local_files
from shardwise.frontend.outputs import Completion
from shardwise.tensors.file_stamps import changed

_IN_FLIGHT = 512  # twice the largest step, so that a request is waiting whenever one ends
# The options that make it another model. The rest, such as tp, may change between runs.
_BEYOND_FILES = ("attention", "config_overrides", "quantize", "random_weights")
_OF_THE_MODEL = (*_BEYOND_FILES, "adapter", "revision", "subfolder", "tokenizer")


def run_batch(model: str, source: Path, target: Path, options: Keywords, sampling: Keywords) -> None:
    if not source.exists() or source.is_dir():
        raise InvalidArgument(f"--input must be a file of JSON lines, and {source} is none.")
    if os.path.exists(target) and target.samefile(source):  # noqa: PTH110 (Path.exists raises in a closed folder)
        raise InvalidArgument(f"--output is the input file, {source}. Give another.")
    settings = [_full_name(model), {name: options[name] for name in _OF_THE_MODEL if name in options}, sampling]
    lines, before = _with_a_request(source), local_files(model, options)
    with open_output(target) as results, closing(ResumeIndex(results.recover(), settings)) as index:
        if index.has_models:
            index.use_model(_model_digest(model, options, before), target)
        # A pipe can be read only once, so it is checked as it runs.
        states = Counter(each.state for each in index.entries(read_lines(source))) if source.is_file() else None
        total, entries = None if states is None else states.total(), index.entries(lines)
        if states is None or states["open"]:
            with LLM(model, **options) as llm:
                index.use_model(digest := _model_digest(model, options, before), target)
                with closing(Progress(total)) as progress:
                    asyncio.run(_answer_all(llm, entries, sampling, digest, results, progress))
        else:
            progress = Progress(total, done=states.total(), failed=states["failed"])
            progress.close()
    if progress.failed:
        raise ShardwiseError(f'{progress.failed:,} of {progress.done:,} lines failed. See "error" in {target}.')


def _full_name(model: str) -> str:
    name = Path(ModelSource.resolve(model))
    return str(name.resolve() if name.is_absolute() else name)


def _model_digest(model: str, options: Keywords, before: Mapping[Path, FileState]) -> str:
    if not (snapshot := Snapshot(model, options)).is_as(before):
        raise changed(model)
    return digest_of([snapshot.identity(), {name: options[name] for name in _BEYOND_FILES if name in options}])


def _with_a_request(source: Path) -> Iterator[Line]:
    """Its lines. An empty file, or one of another kind, is refused before anything is written or loaded."""
    lines = read_lines(source)
    if (first := next(lines, None)) is None:
        raise InvalidArgument(f"{source} holds no request: it is empty.")
    if source.is_file() and all(line.fault for line in read_lines(source)):
        raise InvalidArgument(f"{source} holds no request. Line {first.number} {first.fault}")
    return itertools.chain([first], lines)


async def _answer_all(
    llm: LLM, entries: Iterator[IndexedLine], sampling: Keywords, model: str, results: OutputFile, progress: Progress
) -> None:
    async def take_turns() -> None:
        for entry in entries:
            if entry.state != "open":
                progress.add_former(entry.state == "failed")
                continue
            answer = await _answer(llm, entry.line, sampling)
            results.append({"id": entry.line.id, **answer, "digest": entry.digest, "model_digest": model})
            progress.add("error" in answer, sum(len(each["token_ids"]) for each in answer.get("outputs", ())))

    await asyncio.gather(*(take_turns() for _ in range(_IN_FLIGHT)))


async def _answer(llm: LLM, line: Line, sampling: Keywords) -> Record:
    try:
        completions = await llm.agenerate(**arguments_of(line, sampling))
    except ShardwiseError as error:
        # A rank's death is not the line's fault, so the next run must try it again.
        engine_of(llm).client.check_open()
        return {"error": str(error)}
    return {"outputs": list(map(_output, completions)), "prompt_tokens": len(completions[0].prompt_token_ids)}


def _output(completion: Completion) -> Record:
    names = ["text", "finish_reason", "token_ids", "logprobs", "prompt_logprobs"]
    names += ["drafted", "accepted"] if completion.drafted else []
    names += [name for name in ("reasoning", "tool_calls") if getattr(completion, name)]
    return {name: value for name in names if (value := getattr(completion, name)) is not None}
