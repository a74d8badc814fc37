"""Answering the lines of a file that the output does not have yet."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.checkpoint.digests import FileState
from shardwise.checkpoint.source import ModelSource
from shardwise.cli.batch.input_file import EXAMPLE, Line, read_lines
from shardwise.cli.batch.output_file import Answer, OutputFile, has_failed, open_output
from shardwise.cli.batch.plain_lines import PlainLines
from shardwise.cli.batch.progress import Progress
from shardwise.cli.batch.resume_index import IndexedLine, ResumeIndex, digest_of
from shardwise.cli.flags import Keywords
from shardwise.cli.serve import require_server_extra
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.frontend.model_identity import Snapshot, local_files
from shardwise.logger import warn
from shardwise.tensors.file_stamps import changed

if TYPE_CHECKING:
    from shardwise.cli.batch.openai_lines import OpenAiLines

_IN_FLIGHT = 512  # twice the largest step, so that a request is waiting whenever one ends
# The options that make it another model. The rest, such as tp, may change between runs.
_BEYOND_FILES = ("attention", "config_overrides", "quantize", "random_weights")
_OF_THE_MODEL = (*_BEYOND_FILES, "adapter", "adapters", "revision", "subfolder", "tokenizer")


def run_batch(model: str, source: Path, target: Path, options: Keywords, sampling: Keywords) -> None:
    if not source.exists() or source.is_dir():
        raise InvalidArgument(f"--input must be a file of JSON lines, and {source} is none.")
    if os.path.exists(target) and target.samefile(source):  # noqa: PTH110 (Path.exists raises in a closed folder)
        raise InvalidArgument(f"--output is the input file, {source}. Give another.")
    settings = [_full_name(model), {name: options[name] for name in _OF_THE_MODEL if name in options}, sampling]
    first, lines = _with_a_request(source)
    kind, before = _answerer_for(first), local_files(model, options)
    with open_output(target) as results, closing(ResumeIndex(results.recover(), settings)) as index:
        if index.has_models:
            index.use_model(_model_digest(model, options, before), target)
        # A pipe can be read only once, so it is checked as it runs.
        states = Counter(each.state for each in index.entries(read_lines(source))) if source.is_file() else None
        total, entries = None if states is None else states.total(), index.entries(lines)
        if states is None or states["open"]:
            with closing(kind(model, options, sampling)) as answerer:
                index.use_model(digest := _model_digest(model, options, before), target)
                with closing(Progress(total)) as progress:
                    asyncio.run(_answer_all(answerer.answer, entries, digest, results, progress))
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


def _with_a_request(source: Path) -> tuple[Line, Iterator[Line]]:
    """Its first request, and all its lines. A file with none is refused before anything is written or loaded."""
    lines, before, first = read_lines(source), list[Line](), None
    for line in lines:
        if not source.is_file():  # a pipe cannot be read again
            before.append(line)
        if not line.fault and (line.is_plain or line.is_openai):
            return line, read_lines(source) if source.is_file() else itertools.chain(before, lines)
        first = first or line
    if first is None:
        raise InvalidArgument(f"{source} holds no request: it is empty.")
    fault = first.fault or f'needs "prompt" or "messages", as in {EXAMPLE}.'
    raise InvalidArgument(f"{source} holds no request. Line {first.number} {fault}")


def _answerer_for(first: Line) -> "type[PlainLines | OpenAiLines]":
    if first.is_plain:
        return PlainLines
    require_server_extra("A batch file of OpenAI's")
    from shardwise.cli.batch.openai_lines import OpenAiLines

    return OpenAiLines


async def _answer_all(
    answer: Callable[[Line], Awaitable[Answer]],
    entries: Iterator[IndexedLine],
    model: str,
    results: OutputFile,
    progress: Progress,
) -> None:
    is_told = False

    async def take_turns() -> None:
        nonlocal is_told
        for entry in entries:
            if entry.state != "open":
                progress.add_former(entry.state == "failed")
                continue
            answered = await answer(entry.line)
            results.append(answered.record(entry.digest, model))
            if answered.extra and not is_told and not has_failed(answered.result):
                warn(
                    f"The model does not see these fields, which are copied to the output: {', '.join(answered.extra)}."
                )
                is_told = True
            progress.add(has_failed(answered.result), answered.tokens)

    await asyncio.gather(*(take_turns() for _ in range(_IN_FLIGHT)))
