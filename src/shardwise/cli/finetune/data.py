"""Checking and encoding all the data, before any weights are loaded."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardwise.cli.finetune.chunks import MOST_FAULTS, EncodedChunk, Tally, chunks_of, encode_chunk
from shardwise.cli.finetune.data_source import DataSource
from shardwise.cli.finetune.encoder import Encoder
from shardwise.cli.finetune.parallel import map_in_order
from shardwise.cli.finetune.readers.files import read_rows
from shardwise.cli.finetune.readers.json_file import EXAMPLE
from shardwise.cli.finetune.token_file import TokenFile
from shardwise.cli.status import StatusLine
from shardwise.errors import InvalidArgument, file_errors
from shardwise.logger import warn


def encode_data(source: DataSource, encoder: Encoder, target: Path) -> TokenFile:
    tally = Tally()
    encode = partial(encode_chunk, encoder, source.options)
    with (
        closing(StatusLine()) as status,
        closing(map_in_order(encode, chunks_of(read_rows(source)), encoder.can_be_sent)) as chunks,
        file_errors(f"The token ids cannot be written to {target}"),
    ):
        tokens = TokenFile.write_packed(target, _usable_lines(chunks, tally, status))
    _check(tally, source, encoder)
    _warn_of(tally, encoder)
    counts, unit = tally.counts, "pair" if tally.counts["pair"] else "line"
    kept = f"{tokens.lines:,} {unit}{'s' * (tokens.lines > 1)}"
    status.show(f"{kept}, with {counts['tokens']:,} tokens, of which {counts['trained']:,} are trained")
    status.close()
    return replace(tokens, is_preference=True, digest=f"pairs-{tokens.digest}") if counts["pair"] else tokens


def _usable_lines(chunks: Iterable[EncodedChunk], tally: Tally, status: StatusLine) -> Iterator[list[bytes]]:
    for lines, of_chunk in chunks:
        tally.add(of_chunk)
        if len(tally.faults) >= MOST_FAULTS:
            return
        if status.is_due:
            status.show(f"Reading line {tally.counts['lines']:,}")
        yield from lines


def _check(tally: Tally, source: DataSource, encoder: Encoder) -> None:
    counts, faults = tally.counts, tally.faults[:MOST_FAULTS]
    missing = [name for name in source.options.named_columns if name not in tally.named_columns]
    # Evaluation data may lack a column that only had to be ignored.
    missing = [name for name in missing if not (source.is_evaluation and name in (source.options.ignore_column or []))]
    absent = [
        f'{source} has no column "{name}". Its columns are {", ".join(tally.columns)}.'
        for name in missing
        if tally.columns
    ]
    if faults or absent:
        raise InvalidArgument("\n".join([*absent, *faults, *["The rest was not read."] * (len(faults) == MOST_FAULTS)]))
    if counts["pair"] and counts["single"]:
        raise InvalidArgument(
            f"{tally.first['pair']} is a preference pair, and {_lower(tally.first['single'])} is not. "
            "Train on the two kinds in separate runs."
        )
    if not counts["pair"] + counts["single"]:
        reasons = {
            "unwanted": f"{counts['unwanted']:,} lines are left out by their train, label or weight.",
            "lost": f"Every reply begins after --max-length {encoder.max_length}. Raise that.",
            "tied": f"Chosen and rejected do not differ within --max-length {encoder.max_length}.",
            "empty": "Every text or reply is empty.",
        }
        reason = next((text for kind, text in reasons.items() if counts[kind]), f"Add lines like {EXAMPLE}.")
        raise InvalidArgument(f"{source} has nothing to train on. {reason}")


def _warn_of(tally: Tally, encoder: Encoder) -> None:
    counts, limit = tally.counts, f"--max-length {encoder.max_length}"
    for note in tally.notes:
        warn(note)
    for kind, what in [
        ("cut", f"were cut to {limit}"),
        ("lost", f"are left out, since their replies begin after {limit}"),
        ("empty", "are left out, since their text or reply is empty"),
        ("tied", f"are left out, since chosen and rejected do not differ within {limit}"),
        ("unwanted", "are left out, since their train, label or weight says so"),
        ("split", "become several sequences, since the chat template writes a reply otherwise once another follows"),
    ]:
        if counts[kind]:
            warn(f"{counts[kind]:,} of {counts['lines']:,} lines {what}. The first is {_lower(tally.first[kind])}.")
    if tally.unused:
        warn(f"These fields are not used: {', '.join(sorted(tally.unused))}. --column makes one part of the example.")


def _lower(place: str) -> str:
    return place[0].lower() + place[1:]
