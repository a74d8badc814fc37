"""Encoding a run of rows. The outcome depends on nothing but those rows, so any process can do it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.cli.finetune.columns import check_label, is_unwanted, unused_fields
from shardwise.cli.finetune.data_source import DataOptions
from shardwise.cli.finetune.encoder import Encoder, TrainingSequence
from shardwise.cli.finetune.fields import Fields, find_column
from shardwise.cli.finetune.forms import read_example
from shardwise.cli.finetune.readers.row import Row
from shardwise.cli.finetune.token_file import pack
from shardwise.errors import InvalidArgument

MOST_FAULTS = 5
_MOST_NAMES = 30
_ROWS, _CHARACTERS = 128, 1 << 18  # in a chunk, at most

Names = dict[str, None]  # a set that keeps its order


@dataclass
class Tally:
    """What the user is told about some rows."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)  # the place of the first row of each kind
    faults: list[str] = field(default_factory=list)
    notes: Names = field(default_factory=dict)
    unused: Names = field(default_factory=dict)
    columns: Names = field(default_factory=dict)
    named_columns: set[str] = field(default_factory=set)  # those of the flags that some row has

    def count(self, kind: str, row: Row) -> None:
        self.counts[kind] += 1
        self.first.setdefault(kind, row.place)

    def add(self, later: "Tally") -> None:
        self.counts.update(later.counts)
        self.first = later.first | self.first
        self.faults += later.faults
        self.named_columns |= later.named_columns
        for names, more in [(self.notes, later.notes), (self.unused, later.unused), (self.columns, later.columns)]:
            names.update(dict.fromkeys([each for each in more if each not in names][: _MOST_NAMES - len(names)]))


class EncodedChunk(NamedTuple):
    lines: list[list[bytes]]  # each one's packed sequences
    tally: Tally


def chunks_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = list[Row](), 0
    for row in rows:
        chunk.append(row)
        size += len(str(row.content))
        if len(chunk) == _ROWS or size > _CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_chunk(encoder: Encoder, options: DataOptions, rows: list[Row]) -> EncodedChunk:
    lines, tally = [], Tally()
    encoder.forget_earlier_lines()
    for row in rows:
        tally.counts["lines"] += 1
        try:
            if sequences := _encode_row(row, encoder, options, tally):
                lines.append(list(map(pack, sequences)))
        except InvalidArgument as fault:
            tally.faults.append(f"{row.place}: {fault}")
            if len(tally.faults) == MOST_FAULTS:
                break
    tally.notes |= encoder.template.notes
    return EncodedChunk(lines, tally)


def _encode_row(row: Row, encoder: Encoder, options: DataOptions, tally: Tally) -> list[TrainingSequence]:
    if row.fault:
        raise InvalidArgument(f"It {row.fault}")
    tally.columns |= dict.fromkeys(row.content)
    tally.named_columns.update(name for name in options.named_columns if find_column(row.content, name) is not None)
    fields = Fields(row.content, options, row.is_untyped)
    if is_unwanted(fields.rest):
        tally.count("unwanted", row)
        return []
    example = read_example(row.content, fields, options, encoder.template)
    if not example.lines:
        tally.count("empty", row)
        return []
    fields.check_mapped_are_taken()
    check_label(example.lines[0])
    sides = [encoder.encode(line, example.prompt) for line in example.lines]
    tally.unused |= dict.fromkeys([*fields.unused, *unused_fields(example.lines[0], sides[0].messages)])
    if example.note:
        tally.notes[example.note] = None
    sequences, was_cut = [each for side in sides for each in side.sequences], any(side.was_cut for side in sides)
    is_pair = len(sides) == 2
    if not all(side.sequences for side in sides):
        tally.count("lost" if was_cut else "empty", row)
        return []
    if is_pair and len(sequences) > 2:
        raise InvalidArgument("The chat template cannot write several chosen or rejected replies as one sequence.")
    if is_pair and sequences[0] == sequences[1]:
        tally.count("tied", row)
        return []
    kinds = {"pair": is_pair, "single": not is_pair, "cut": was_cut, "split": len(sequences) > len(sides)}
    for kind in (kind for kind, applies in kinds.items() if applies):
        tally.count(kind, row)
    for ids, trained in sequences:
        tally.counts.update(tokens=len(ids), trained=sum(trained))
    return sequences
