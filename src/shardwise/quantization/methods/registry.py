"""The readers of quantized checkpoints, by the `quant_method` of their `quantization_config`."""

from collections.abc import Callable
from typing import Any

from shardwise.errors import ShardwiseError, explained
from shardwise.quantization.methods import saved
from shardwise.quantization.methods.auto_round import auto_round_reader
from shardwise.quantization.methods.awq import awq_reader
from shardwise.quantization.methods.bitsandbytes import bitsandbytes_reader
from shardwise.quantization.methods.compressed_tensors import compressed_tensors_reader
from shardwise.quantization.methods.fp4 import mxfp4_reader
from shardwise.quantization.methods.fp8 import fp8_reader
from shardwise.quantization.methods.gptq import gptq_reader
from shardwise.quantization.methods.modelopt import modelopt_reader
from shardwise.quantization.methods.stored_module import Reader, Settings

_READERS: dict[str, Callable[[Settings], Reader]] = {
    "gptq": gptq_reader,
    "awq": awq_reader,
    "auto-round": auto_round_reader,
    "intel/auto-round": auto_round_reader,
    "fp8": fp8_reader,
    "fbgemm_fp8": fp8_reader,
    "mxfp8": fp8_reader,
    "mxfp4": mxfp4_reader,
    "modelopt": modelopt_reader,
    "compressed-tensors": compressed_tensors_reader,
    "bitsandbytes": bitsandbytes_reader,
    "gguf": lambda settings: Reader(),  # the file states each tensor's type; see `gguf.quantized_matrix`
    saved.METHOD: lambda settings: Reader(saved.read_saved),
}


def reader_for(config: Any) -> Reader:
    """Refuses an unknown scheme or setting, before any weights are fetched."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return Reader()
    with explained("The quantization_config is not valid"):
        method = settings.get("quant_method", "an unnamed method")
        if method not in _READERS:
            raise ShardwiseError(
                f"The checkpoint is quantized ({method}), which is not supported. These are: {', '.join(_READERS)}. "
                "Use another checkpoint of the model, or the original with quantize."
            )
        return _READERS[method](settings)
