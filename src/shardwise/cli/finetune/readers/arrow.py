"""Parquet and Arrow files, streamed by `datasets`, less what Arrow's types add to the rows."""

import glob
import json
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwise.cli.finetune.data_source import DataSource
from shardwise.cli.finetune.readers import library
from shardwise.cli.finetune.readers.row import Row
from shardwise.cli.finetune.readers.splits import DataFile
from shardwise.errors import warn

_BATCH = 256  # rows


def read(file: DataFile, kind: str, source: DataSource) -> Iterator[Row]:
    """One file at a time, since `datasets` would force the first file's columns on the others."""
    datasets, options = library.datasets(), dict[str, Any]()
    if kind == "parquet":
        from pyarrow.dataset import ParquetFragmentScanOptions

        # By default a whole row group is read at once, and that can be the whole file.
        scanning = ParquetFragmentScanOptions(use_buffered_stream=True, buffer_size=1 << 20, pre_buffer=False)
        options = {"batch_size": _BATCH, "fragment_scan_options": scanning}
    address = file.address if library.is_remote(file.address) else glob.escape(str(Path(file.address).absolute()))
    with TemporaryDirectory() as cache:  # for a lock file
        rows = datasets.load_dataset(
            kind,
            data_files=address,
            split="train",
            streaming=True,
            token=source.hub.get("token"),
            cache_dir=cache,
            **options,
        )
    number, restorer = 0, _Restorer()
    for table in rows.with_format("arrow").iter(_BATCH):
        types = dict(zip(table.schema.names, table.schema.types, strict=True))
        for row in table.to_pylist():
            number += 1
            yield Row(f"Row {number} of {file.name}", {key: restorer.plain(row[key], types[key]) for key in types})
    if restorer.has_merged_tools:
        warn(
            f"{file.name} stores different tools or calls with one set of fields. The nulls that this adds are "
            "removed, but it may have changed the order of keys, and integers to floats. JSON strings keep both."
        )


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
