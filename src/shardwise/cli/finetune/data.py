"""Checking and encoding the whole data file, before any rank starts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from shardwise.cli.finetune.encoding import Encoder, Tokens
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.cli.json_lines import read_json_lines
from shardwise.cli.status import StatusLine
from shardwise.errors import InvalidArgument, notice

_EXAMPLE = '{"text": "Hello"}'
_MOST_FAULTS = 5


def encode_file(data: Path, encoder: Encoder, target: Path) -> TokenFile:
    counts: Counter[str] = Counter()
    with closing(StatusLine()) as status:
        tokens = TokenFile.write(target, _usable_lines(data, encoder, counts, status))
    lines, limit = counts["lines"], f"--max-length {encoder.max_length}"
    if not tokens.lines:
        reason = f"Every reply begins after {limit}. Raise that." if counts["lost"] else f"Add lines like {_EXAMPLE}."
        raise InvalidArgument(f"{data} has nothing to train on. {reason}")
    for kind, what in [
        ("cut", f"were cut to {limit}"),
        ("lost", f"are left out, since their replies begin after {limit}"),
        ("empty", "are left out, since their text is empty"),
        ("split", "become several sequences, since the chat template writes a reply otherwise once another follows"),
    ]:
        if counts[kind]:
            notice(f"{counts[kind]:,} of {lines:,} lines {what}.")
    status.show(f"{tokens.lines:,} lines, with {counts['tokens']:,} tokens, of which {counts['trained']:,} are trained")
    status.close()
    return tokens


def _usable_lines(data: Path, encoder: Encoder, counts: Counter[str], status: StatusLine) -> Iterator[list[Tokens]]:
    faults: list[str] = []
    for line in read_json_lines(data, _EXAMPLE):
        counts["lines"] += 1
        if status.is_due:
            status.show(f"Reading line {line.number:,}")
        try:
            if line.fault:
                raise InvalidArgument(f"It {line.fault}")
            sequences, was_cut = encoder.encode(line.content)
        except InvalidArgument as fault:
            faults.append(f"Line {line.number} of {data}: {fault}")
            if len(faults) == _MOST_FAULTS:
                break
            continue
        if not sequences:
            counts["lost" if was_cut else "empty"] += 1
            continue
        counts.update(cut=was_cut, split=len(sequences) > 1)
        for ids, trained in sequences:
            counts.update(tokens=len(ids), trained=sum(trained))
        yield sequences
    if faults:
        raise InvalidArgument("\n".join([*faults, *["The rest was not read."] * (len(faults) == _MOST_FAULTS)]))
