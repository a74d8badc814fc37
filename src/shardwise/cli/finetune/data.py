"""Checking and encoding the whole data file, before any rank starts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from shardwise.cli.finetune.columns import is_unwanted
from shardwise.cli.finetune.data_source import DataSource
from shardwise.cli.finetune.encoder import Encoder, TrainingSequence
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.cli.json_lines import read_json_lines
from shardwise.cli.status import StatusLine
from shardwise.errors import InvalidArgument, file_errors, warn

_EXAMPLE = '{"text": "Hello"}'
_MOST_FAULTS = 5
_MOST_NAMED_FIELDS = 20


def encode_data(source: DataSource, encoder: Encoder, target: Path) -> TokenFile:
    data = source.path
    counts, unused = Counter[str](), set[str]()
    with closing(StatusLine()) as status, file_errors(f"The token ids cannot be written to {target}"):
        tokens = TokenFile.write(target, _usable_lines(data, encoder, counts, unused, status))
    lines, limit = counts["lines"], f"--max-length {encoder.max_length}"
    if not tokens.lines:
        reason = f"Every reply begins after {limit}. Raise that." if counts["lost"] else f"Add lines like {_EXAMPLE}."
        if counts["unwanted"]:
            reason = f"{counts['unwanted']:,} lines are left out by their train, label or weight."
        raise InvalidArgument(f"{data} has nothing to train on. {reason}")
    for kind, what in [
        ("cut", f"were cut to {limit}"),
        ("lost", f"are left out, since their replies begin after {limit}"),
        ("empty", "are left out, since their text is empty"),
        ("unwanted", "are left out, since their train, label or weight says so"),
        ("split", "become several sequences, since the chat template writes a reply otherwise once another follows"),
    ]:
        if counts[kind]:
            warn(f"{counts[kind]:,} of {lines:,} lines {what}.")
    if unused:
        warn(f'Only "text" and "messages" are trained on. These fields are not used: {", ".join(sorted(unused))}.')
    kept = "1 line" if tokens.lines == 1 else f"{tokens.lines:,} lines"
    status.show(f"{kept}, with {counts['tokens']:,} tokens, of which {counts['trained']:,} are trained")
    status.close()
    return tokens


def _usable_lines(
    data: Path, encoder: Encoder, counts: Counter[str], unused: set[str], status: StatusLine
) -> Iterator[list[TrainingSequence]]:
    faults: list[str] = []
    for line in read_json_lines(data, _EXAMPLE):
        counts["lines"] += 1
        if status.is_due:
            status.show(f"Reading line {line.number:,}")
        try:
            if line.fault:
                raise InvalidArgument(f"It {line.fault}")
            if is_unwanted(line.content):
                counts["unwanted"] += 1
                continue
            sequences, was_cut, fields = encoder.encode(line.content)
        except InvalidArgument as fault:
            faults.append(f"Line {line.number} of {data}: {fault}")
            if len(faults) == _MOST_FAULTS:
                break
            continue
        if len(unused) < _MOST_NAMED_FIELDS:
            unused.update(fields[:_MOST_NAMED_FIELDS])
        if not sequences:
            counts["lost" if was_cut else "empty"] += 1
            continue
        counts.update(cut=was_cut, split=len(sequences) > 1)
        for ids, trained in sequences:
            counts.update(tokens=len(ids), trained=sum(trained))
        yield sequences
    if faults:
        raise InvalidArgument("\n".join([*faults, *["The rest was not read."] * (len(faults) == _MOST_FAULTS)]))
