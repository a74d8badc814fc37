"""Which function reads which `quantization_config`."""

from collections.abc import Callable
from typing import Any

from shardwise.errors import ShardwiseError, explained
from shardwise.quantization import saved
from shardwise.quantization.compressed_tensors import compressed_tensors_reader
from shardwise.quantization.fp8 import fp8_reader
from shardwise.quantization.gptq import awq_reader, gptq_reader
from shardwise.quantization.stored_module import Catalog, Settings

# Each checks the settings. What it returns replaces a matrix's parts by one GroupedTensor under the weight's name.
_READERS: dict[str, Callable[[Settings], Callable[[Catalog], Catalog]]] = {
    "gptq": gptq_reader,
    "awq": awq_reader,
    "fp8": fp8_reader,
    "fbgemm_fp8": fp8_reader,
    "compressed-tensors": compressed_tensors_reader,
    "gguf": lambda settings: dict,  # such a file lists its matrices whole
    saved.METHOD: lambda settings: saved.read_saved,
}


def reader_for(config: Any) -> Callable[[Catalog], Catalog]:
    """Refuses an unknown scheme or setting, before any weights are fetched."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return lambda catalog: catalog
    with explained("The quantization_config is not valid"):
        method = settings.get("quant_method", "an unnamed method")
        if method not in _READERS:
            raise ShardwiseError(
                f"The checkpoint is quantized ({method}), which is not supported. These are: {', '.join(_READERS)}. "
                "Use another checkpoint of the model, or the original with quantize."
            )
        return _READERS[method](settings)
