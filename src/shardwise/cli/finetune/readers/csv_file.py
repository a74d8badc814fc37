"""CSV and TSV, as programs and spreadsheets save them. Every cell stays the text that it is."""

import csv
import itertools
import re
from collections.abc import Iterator

from shardwise.cli.finetune.columns import NAMES, folded
from shardwise.cli.finetune.data_source import DataOptions
from shardwise.cli.finetune.forms import names_a_form, no_known_form
from shardwise.cli.finetune.readers.row import NOT_UTF8, Row, has_stray_bytes
from shardwise.errors import InvalidArgument

_DELIMITERS = ",;\t|"
_LONGEST_CELL = 1 << 24  # characters; after a quote that is never closed, the rest of the file would be one cell
_LINES_WITH_HEADER = 30  # at most
_QUOTING = 'A cell that holds {} or a line break goes in quotes, and a quote inside it is doubled ("").'


def begins_with_header(text: str, options: DataOptions) -> bool:
    """Of a file that is not named as a table, such as Excel's "Unicode Text"."""
    line = re.split("[\r\n]", text[:1000], maxsplit=1)[0]
    if "\t" in line:
        return _is_header(_cells(line, "\t"), options)
    names = set(map(folded, re.split("[,;]", line)))  # prose has commas too, so every cell must be a known name
    return len(names) > 1 and names <= set(itertools.chain(*NAMES.values())) and names_a_form(names)


def read(lines: Iterator[str], name: str, usual_delimiter: str, options: DataOptions) -> Iterator[Row]:
    first = list(itertools.islice(lines, _LINES_WITH_HEADER))
    if not (found := _find_header(first, name, usual_delimiter, options)):
        return
    skipped, delimiter = found
    lines = (line.removeprefix("\ufeff") for line in itertools.chain(first[skipped:], lines))  # of joined files
    if first[skipped].endswith(("\r\n", "\r")):  # line breaks inside cells may have been converted too
        lines = (re.sub(r"\r\n?$", "\n", line) for line in lines)
    csv.field_size_limit(_LONGEST_CELL)
    is_spaced = all(cell.startswith(" ") for cell in first[skipped].split(delimiter)[1:] or [""])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    for number in itertools.count(skipped + 1):  # as a spreadsheet shows it
        line = skipped + reader.line_num + 1
        place = f"Row {number}{f' (line {line})' * (line != number)} of {name}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = _QUOTING.format(repr(delimiter))
            raise InvalidArgument(f"{place} has a stray or unclosed quote ({error}). {advice}") from None
        if cells is None:
            return
        if not header:
            header, columns = cells, _column_names(cells, place)
        elif (cells == header and len(cells) > 1) or not "".join(cells).strip():  # joined files repeat the header
            continue
        elif has_stray_bytes("".join(cells)):
            yield Row(place, cells, NOT_UTF8)
        elif len(cells) != len(header):
            counted = f"has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {len(header)}."
            yield Row(place, cells, f"{counted} {_QUOTING.format(repr(delimiter))}")
        else:
            yield Row(place, dict(zip(columns, cells, strict=True)), is_untyped=True)


def _find_header(lines: list[str], name: str, usual_delimiter: str, options: DataOptions) -> tuple[int, str] | None:
    """Its index and its delimiter. None in an empty file."""
    filled = [
        (index, line, max(usual_delimiter + _DELIMITERS, key=lambda each: len(_cells(line, each))))
        for index, line in enumerate(lines)
        if line.strip(f'{_DELIMITERS}" \r\n') and not re.fullmatch(r'"?sep=.{0,9}\s*', line)  # Excel's hint
    ]
    if not filled and len(lines) < _LINES_WITH_HEADER:
        return None
    index, line, delimiter = filled[0] if filled else (0, lines[0], usual_delimiter)
    if has_stray_bytes(line):
        raise InvalidArgument(f"Line {index + 1} of {name} {NOT_UTF8}")
    if _is_header(_cells(line, delimiter), options):
        return index, delimiter
    if later := next((index for index, line, each in filled if _is_header(_cells(line, each), options)), None):
        raise InvalidArgument(f"The header of {name} seems to be on line {later + 1}. Remove the lines above it.")
    raise InvalidArgument(f"The first row of {name} must name its columns. {no_known_form(_cells(line, delimiter))}")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _is_header(cells: list[str], options: DataOptions) -> bool:
    names = set(map(folded, cells))
    return names_a_form(names | {part for part, column in options.column or [] if folded(column) in names})


def _column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InvalidArgument(f'{place} names the column "{repeated}" twice, so one would be lost. Rename one.')
    return names
