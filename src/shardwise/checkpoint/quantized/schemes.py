"""Which function reads which `quantization_config`."""

from collections.abc import Callable, Mapping
from typing import Any

from shardwise.checkpoint.quantized import saved
from shardwise.checkpoint.tensors import ListedTensor
from shardwise.errors import ShardwiseError

Catalog = dict[str, ListedTensor]

# Each takes the catalog and the settings. It replaces a matrix's parts by one GroupedTensor under the weight's name.
_READERS: dict[str, Callable[[Catalog, Mapping[str, Any]], Catalog]] = {saved.METHOD: saved.read_saved}


def reader_for(config: Any) -> Callable[[Catalog], Catalog]:
    """Refuses an unknown scheme, before any weights are fetched."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return lambda catalog: catalog
    method = settings.get("quant_method", "an unnamed method")
    if method not in _READERS:
        raise ShardwiseError(f"The checkpoint is quantized ({method}), which is not supported. Use the original.")
    return lambda catalog: _READERS[method](catalog, settings)
