"""GPTQ. It stores `qweight` [inputs, outputs], and `scales` and `qzeros` [groups, outputs].

Codes are packed into 32-bit words along the inputs, and zeros along the outputs.
"""

import re
from dataclasses import replace
from functools import partial

from shardwise.errors import check_integer
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.methods.assembly import assemble
from shardwise.quantization.methods.stored_module import Reader, Settings, StoredModule, check_setting, groups_in
from shardwise.quantization.tensors import GroupedTensor, packed_codes
from shardwise.quantization.views import Unpacked
from shardwise.tensors.sources import whole
from shardwise.tensors.views import Transposed


def gptq_reader(settings: Settings) -> Reader:
    check_setting("gptq", "checkpoint_format", format_of(settings, "gptq"), ("gptq", "gptq_v2"))
    # GPTQModel's `dynamic` changes the settings of the modules that match a pattern. The first match counts.
    dynamic = {
        re.compile(pattern.removeprefix("+:")): {**settings, **own}
        for pattern, own in (settings.get("dynamic") or {}).items()
        if not pattern.startswith("-:") and own.get("bits") not in (16, 32)
    }
    for each in (settings, *dynamic.values()):
        check_sizes("gptq", each, (4, 8))
        check_setting("gptq", "pack_dtype", each.get("pack_dtype", "int32"), ("int32",))
        for name in ("is_marlin_format", "adapter", "rotation"):
            check_setting("gptq", name, each.get(name))

    def build(parts: StoredModule) -> GroupedTensor:
        matches = (own for pattern, own in dynamic.items() if pattern.match(parts.module))
        return gptq_matrix(parts, next(matches, settings))

    kinds = {f"int{each['bits']}" for each in (settings, *dynamic.values())}
    return Reader(partial(assemble, markers=["qweight"], build=build), kinds)


def format_of(settings: Settings, default: str) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or default).lower()


def check_sizes(method: str, settings: Settings, bits: tuple[int, ...]) -> None:
    check_setting(method, "bits", settings.get("bits"), bits)
    if settings.get("group_size") != -1:
        check_integer(f"The {method} group_size, unless it is -1,", settings.get("group_size", 128), 1)


def gptq_matrix(parts: StoredModule, settings: Settings) -> GroupedTensor:
    bits, words = settings["bits"], parts.take("qweight", ["int32"])
    codes = Unpacked(Transposed(words, 0, 1), 1, (words.shape[1], words.shape[0] * 32 // bits), bits)
    matrix = with_scales(parts, settings, codes)
    assert isinstance(matrix.zeros, Unpacked) and isinstance(matrix.groups, int)
    # The first format stores each zero less 1.
    zeros = replace(matrix.zeros, added=int(format_of(settings, "gptq") == "gptq"), carries=_zeros_borrow(settings))
    is_shuffled = bool(settings.get("desc_act")) and not settings.get("static_groups")
    groups = parts.take_groups("g_idx", codes.shape[1], matrix.groups, is_shuffled)
    matrix = replace(matrix, zeros=zeros, groups=groups, path=words.path)
    if settings.get("sym", True):
        zero_point = matrix.quant_format.traits.zero_point
        if _are_whole_words_of(zeros, zero_point) or ((values := zeros.read(whole(zeros.shape))) == zero_point).all():
            return replace(matrix, zeros=None, quant_format=replace(matrix.quant_format, has_zeros=False))
        if (values == values[0, 0]).all():
            fault = f"is symmetric around {values[0, 0]}, not {zero_point}, in the stated checkpoint_format"
            raise parts.error("qzeros", words, fault)
    return matrix


def _are_whole_words_of(zeros: Unpacked, value: int) -> bool:
    """Spares the unpacking, since a model may have tens of thousands of these tensors."""
    word = (value - zeros.added) * (0xFFFFFFFF // ((1 << zeros.bits) - 1))
    return bool((zeros.words.read(whole(zeros.words.shape)).view("uint32") == word).all())


def _zeros_borrow(settings: Settings) -> bool:
    """Whether the writer took the 1s from whole words, so that a zero of 0 borrowed from its neighbour.

    GPTQModel's source does so up to release 7.7.
    """
    writer = re.search(r"gptqmodel:(\d+)\.(\d+)", str((settings.get("meta") or {}).get("quantizer")))
    return writer is not None and (int(writer[1]), int(writer[2])) <= (7, 7)


def with_scales(parts: StoredModule, settings: Settings, codes: Unpacked) -> GroupedTensor:
    (outputs, inputs), kind = codes.shape, f"int{codes.bits}"
    size = inputs if settings.get("group_size") == -1 else settings.get("group_size", 128)
    groups = groups_in(inputs, size)
    scales = parts.take_scales("scales", (groups, outputs))
    words = parts.take("qzeros", ["int32"], (groups, groups_in(outputs, 32 // codes.bits)))
    zeros = Unpacked(Transposed(words, 0, 1), 0, (outputs, groups), codes.bits, codes.places)
    quant_format = QuantFormat(kind, scales.dtype, has_zeros=True)
    blocks, by_output = packed_codes(codes), Transposed(scales, 0, 1)
    return GroupedTensor(codes.shape, quant_format, blocks, by_output, zeros, size, is_stored_by_input=True)
