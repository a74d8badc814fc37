"""AWQ. Its tensors are GPTQ's, but its codes are packed along the outputs too, and in another order."""

from dataclasses import replace
from functools import partial

from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.gptq import check_sizes, format_of, with_scales
from shardwise.quantization.methods.stored_module import Reader, Settings, StoredModule, check_setting
from shardwise.quantization.tensors import GroupedTensor
from shardwise.quantization.views import Unpacked
from shardwise.tensors.views import Transposed

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def awq_reader(settings: Settings) -> Reader:
    for version in (format_of(settings, "gemm"), str(settings.get("version") or "gemm").lower()):
        check_setting("awq", "version", version, ("gemm",))
    if settings.get("backend") == "llm-awq":  # says gemm too, and packs in another order
        check_setting("awq", "backend", "llm-awq")
    for name in ("adapter", "rotation"):
        check_setting("awq", name, settings.get(name))
    check_sizes("awq", settings, (4,))
    return Reader(partial(assemble, markers=["qweight"], build=partial(awq_matrix, settings=settings)), ["int4"])


def awq_matrix(parts: StoredModule, settings: Settings) -> GroupedTensor:
    words = parts.take("qweight", ["int32"])
    codes = Unpacked(Transposed(words, 0, 1), 0, (words.shape[1] * 8, words.shape[0]), 4, _PLACES)
    return replace(with_scales(parts, settings, codes), path=words.path)
