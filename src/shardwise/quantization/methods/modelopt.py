"""NVIDIA's ModelOpt. A checkpoint may mix formats, and each module's tensors tell which it has."""

from functools import partial

from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.fp4 import FLOAT_MARKERS, float_matrix
from shardwise.quantization.methods.fp8 import USUAL_BLOCK
from shardwise.quantization.methods.stored_module import Reader, Settings, check_block, check_setting

# The others are of integers, or need each input scaled first.
_KINDS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"), "fp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
}


def modelopt_reader(settings: Settings) -> Reader:
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    layers = (settings.get("quantized_layers") or {}).values() if is_mixed else [settings]
    schemes = {(each["quant_algo"].upper(), each.get("group_size")) for each in layers if each.get("quant_algo")}
    block = USUAL_BLOCK
    for algorithm, size in schemes:
        check_setting("modelopt", "quant_algo", algorithm, _KINDS)
        if size and _KINDS[algorithm] == "nvfp4":
            check_setting("modelopt", "NVFP4's group_size", size, (16,))
        elif size and algorithm == "FP8_PB_WO":
            block = check_block("group_size", (size, size))
    build = partial(float_matrix, block=block)
    return Reader(partial(assemble, markers=FLOAT_MARKERS, build=build), {_KINDS[each] for each, _ in schemes})
