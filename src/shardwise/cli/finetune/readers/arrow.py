"""Parquet and Arrow files, less what Arrow's types add to the rows."""

import json
import math
from collections.abc import Iterator
from typing import Any

from shardwise.cli.finetune.readers import library
from shardwise.cli.finetune.readers.row import Row
from shardwise.logger import warn

_BATCH = 256  # rows


def read(stream: Any, kind: str, name: str) -> Iterator[Row]:
    number, restorer = 0, _Restorer()
    for table in _batches(stream, kind):
        types = dict(zip(table.schema.names, table.schema.types, strict=True))
        for row in table.to_pylist():
            number += 1
            yield Row(f"Row {number} of {name}", {key: restorer.plain(row[key], types[key]) for key in types})
    if restorer.has_merged_tools:
        warn(
            f"{name} stores different tools or calls with one set of fields. The nulls that this adds are "
            "removed, but it may have changed the order of keys, and integers to floats. JSON strings keep both."
        )


def _batches(stream: Any, kind: str) -> Iterator[Any]:
    library.require()
    from pyarrow import ipc, parquet

    if kind == "parquet":  # by default a whole row group is read at once, and that can be the whole file
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        stored = file.iter_batches(_BATCH, use_threads=False)
    elif stream.peek(6).startswith(b"ARROW1"):
        file = ipc.open_file(stream)
        stored = map(file.get_batch, range(file.num_record_batches))
    else:
        stored = ipc.open_stream(stream)
    return (batch.slice(start, _BATCH) for batch in stored for start in range(0, len(batch), _BATCH))


class _Restorer:
    def __init__(self) -> None:
        self.has_merged_tools = False

    def plain(self, value: Any, kind: Any, name: str = "") -> Any:
        """As JSON would give it. A struct has the fields of every row, and null where a row lacks one."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if getattr(kind, "extension_name", None) == "arrow.json":
            return _loaded(value)
        if isinstance(value, dict):
            if name in ("arguments", "properties"):
                self.has_merged_tools |= any(map(_may_be_changed, value.values()))
            return {key: self.plain(each, kind.field(key).type, key) for key, each in value.items() if each is not None}
        if hasattr(kind, "item_type"):  # a map
            return {key: self.plain(each, kind.item_type) for key, each in value}
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [self.plain(each, kind.value_type) for each in value]
        return value


def _loaded(text: str) -> Any:
    """Unlike the decoder in `datasets`, this one reads floats exactly."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _may_be_changed(value: object) -> bool:
    return value is None or (isinstance(value, float) and value.is_integer())
