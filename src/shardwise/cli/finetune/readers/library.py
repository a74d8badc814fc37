"""The `datasets` library, which takes over a second to import and is therefore loaded only where it is needed."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwise.cli.finetune.data_source import DataSource
from shardwise.errors import ShardwiseError, install_advice


def require() -> None:
    """It brings pyarrow and fsspec with it."""
    if find_spec("datasets") is None:
        raise ShardwiseError(f"Folders, Parquet, Arrow and the Hub need datasets. {install_advice('train')}")


def datasets() -> Any:
    require()
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to the internet, even for a local file
    datasets.config.USE_PARQUET_EXPORT = False  # asks another server for types, which are not needed
    datasets.disable_progress_bars()
    return datasets


def opened(address: str, source: DataSource) -> Any:
    """The bytes as they are stored. Those on the Hub arrive as they are read."""
    if "://" not in address:
        return Path(address).open("rb")
    config = datasets().DownloadConfig(token=source.hub.get("token"))
    return io.BufferedReader(datasets().utils.file_utils.xopen(address, "rb", download_config=config))
