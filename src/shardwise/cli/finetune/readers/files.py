"""Opening one file, and telling its format from its first bytes and its name.

`datasets` finds the files and streams those on the Hub, but its loaders are not used for the rows. Those of JSON and
CSV guess each column's type, which turns "007" into 7, a date into a timestamp and a tool's integers into floats. They
hold a JSON array whole, and that of Parquet reads ahead without limit. So rows come from json, csv and pyarrow.
"""

import io
import itertools
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, TextIO

from shardwise.cli.finetune.data_source import DataOptions, DataSource
from shardwise.cli.finetune.readers import arrow, csv_file, json_file, library
from shardwise.cli.finetune.readers.row import NOT_UTF8, Row, has_stray_bytes
from shardwise.cli.finetune.readers.splits import DataFile, files_of
from shardwise.errors import InvalidArgument, explained

_HEAD = 1 << 20  # characters
_SIGNATURES = {
    "parquet": rb"PAR1[\x00-\x1f]",
    "arrow": rb"ARROW1\x00|\xff\xff\xff\xff",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
    "office": rb"\xd0\xcf\x11\xe0",
    "tar": rb"(?s).{257}ustar[ \x00]",
}
_CODEC_PACKAGES = {"gzip": "gzip", "bz2": "bz2", "xz": "lzma", "zstd": "zstandard", "lz4": "lz4"}
_IS_WORKBOOK = '{} is a spreadsheet or another office document. Save it as "CSV UTF-8", and give that file.'


def read_rows(source: DataSource) -> Iterator[Row]:
    for file in files_of(source):
        with explained(f"{file.name} cannot be read", InvalidArgument):
            yield from _rows_of(file, source)


def _rows_of(file: DataFile, source: DataSource) -> Iterator[Row]:
    with ExitStack() as held:
        stream = held.enter_context(library.opened(file.address, source))
        if (kind := _kind_of(stream)) in ("parquet", "arrow"):
            yield from arrow.read(stream, kind, file.name)
            return
        suffixes = PurePath(file.name.lower()).suffixes
        if kind == "zip":
            stream = held.enter_context(_only_member(held.enter_context(zipfile.ZipFile(stream)), file.name))
            suffixes = PurePath(stream.name.lower()).suffixes
        elif kind in _CODEC_PACKAGES:
            stream = held.enter_context(_decompressed(stream, kind, file.name))
        if (kind := _kind_of(stream)) == "office":
            raise InvalidArgument(_IS_WORKBOOK.format(file.name))
        if kind:
            raise InvalidArgument(
                f"{file.name} must be unpacked first ({kind}). Give the file or folder that it holds."
            )
        encoding = json.detect_encoding(stream.peek(4)[:4])  # UTF-8, or UTF-16 as Windows writes it
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="")
        yield from _rows_of_text(text, file.name, suffixes[-2:], source.options)


def _rows_of_text(text: TextIO, name: str, suffixes: list[str], options: DataOptions) -> Iterator[Row]:
    head = text.read(_HEAD)
    start = head.lstrip("\ufeff \t\r\n")
    is_json = bool(re.match(r'(\[\s*)?\{\s*"', start)) or not {".csv", ".tsv", ".txt", ".md"}.intersection(suffixes)
    is_table = bool({".csv", ".tsv"}.intersection(suffixes)) and not is_json
    if is_json and json_file.spans_lines(start):
        return json_file.read_values(head, text, name)
    lines = itertools.chain(io.StringIO(head + text.readline(), newline=""), text)
    if is_table or (not start.startswith("{") and csv_file.begins_with_header(start, options)):
        return csv_file.read(lines, name, "\t" if ".tsv" in suffixes else ",", options)
    return json_file.read_lines(lines, name) if is_json else _plain_texts(lines, name, options.sample_by)


def _plain_texts(lines: Iterable[str], name: str, unit: str) -> Iterator[Row]:
    def group_of(line: tuple[int, str]) -> object:
        return {"line": line[0], "paragraph": bool(line[1].strip())}.get(unit)

    numbered = enumerate((line.removeprefix("\ufeff").rstrip("\r\n") for line in lines), 1)
    for _, group in itertools.groupby(numbered, group_of):
        numbers, texts = zip(*group, strict=True)
        if (text := "\n".join(texts)).strip():
            yield Row(f"Line {numbers[0]} of {name}", {"text": text}, NOT_UTF8 if has_stray_bytes(text) else None)


def _kind_of(stream: Any) -> str | None:
    start = stream.peek(512)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start)), None)


def _decompressed(stream: Any, kind: str, name: str) -> Any:
    from fsspec.compression import compr

    if kind not in compr:
        raise InvalidArgument(f"{name} is compressed with {kind}. Unpack it, or install {_CODEC_PACKAGES[kind]}.")
    return io.BufferedReader(compr[kind](stream, mode="rb"))


def _only_member(archive: zipfile.ZipFile, name: str) -> Any:
    members = [each for each in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", each)]
    if {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}.intersection(members):
        raise InvalidArgument(_IS_WORKBOOK.format(name))
    if len(members) != 1:
        raise InvalidArgument(f"{name} is an archive of {len(members)} files. Unpack it, and give the folder.")
    return archive.open(members[0])
