"""Telling whether two decoders are the same model. Cache files hold these values, so they must not change."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardwise.models.spec import ModelSpec
from shardwise.quantization.tensors import GroupedTensor
from shardwise.sharding.ranges import Ranges
from shardwise.tensors.dtypes import convert
from shardwise.tensors.sources import TensorSource, whole
from shardwise.tensors.views import Transposed

NO_EXPERTS = [0, True]
_RUN_ITEMS = 1 << 22  # long, since a busy model answers one question between steps


def settings_of(model: ModelSpec) -> dict[str, Any]:
    """What decides the keys and values, beyond the weights. As JSON would hold it."""
    stated: dict[str, list[Any]] = defaultdict(list)  # a value from each sublayer that has the setting
    for sublayer in model.sublayers:
        for name, value in sublayer.identity().items():
            stated[name].append(value)
    scales = [model.input_scale, model.residual_scale]
    # These few are stored in a shorter form than one value for each layer, or in a fixed place.
    rotaries = stated.pop("rotary embedding", [])
    distinct = [each for index, each in enumerate(rotaries) if rotaries.index(each) == index]
    return {
        "layers": len(model.layers),
        "heads": _once_if_equal(stated.pop("heads", [])),
        "residual stream": [model.residual, model.embedding_scale, *(scales if scales != [1, 1] else [])],
        "positions": [model.position_offset, *_once_if_equal(stated.pop("positions", []))],
        "rotary embedding": [list(map(distinct.index, rotaries)), *distinct],
        "windows": stated.pop("windows", []),
        "attention scores": stated.pop("attention scores", []),
        "norms": [[n.epsilon, n.centered, n.weight_offset] for n in (layer.norms[0] for layer in model.layers)],
        "activation": stated.pop("activation", []),
        "experts": _once_if_equal(stated.pop("experts", [NO_EXPERTS])),
        **stated,
    }


def _once_if_equal(values: list[list[Any]]) -> list[Any]:
    return values[0] if values and values.count(values[0]) == len(values) else values


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Among the entries that `theirs` has."""
    return next((name for name, value in theirs.items() if name not in ours or not _alike(ours[name], value)), None)


def _alike(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_alike, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):  # processors round powers differently
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs)


def sampled_rows(shape: tuple[int, ...]) -> Ranges:
    """Enough to tell most models apart at once. Only `whole_checksum_of` can show that two are the same."""
    if len(shape) < 2:
        return (range(math.prod(shape)),)
    return tuple(range(row, row + 1) for row in sorted({0, shape[0] // 2, shape[0] - 1}))


def checksum_of(tensor: TensorSource) -> int:
    values = tensor.read([sampled_rows(tensor.shape), *whole(tensor.shape[1:])] if tensor.shape else [])
    return zlib.crc32(convert(values, "float32").tobytes())


def whole_checksum_of(tensor: TensorSource) -> int:
    if len(tensor.shape) < 2:
        return checksum_of(tensor)
    if isinstance(tensor, Transposed):  # so that it is read in the order in which it is stored
        return whole_checksum_of(tensor.source)
    rows, others = range(tensor.shape[0]), whole(tensor.shape[1:])
    step, checksum = max(1, _RUN_ITEMS // max(1, math.prod(tensor.shape[1:]))), 0
    for run in (rows[start : start + step] for start in rows[::step]):
        if isinstance(tensor, GroupedTensor):  # dequantizing would take several times as long
            parts = [each for each in tensor.read_blocks((run,), tensor.arrange(*others)) if each is not None]
        else:
            parts = [convert(tensor.read([(run,), *others]), "float32")]
        for part in parts:
            checksum = zlib.crc32(part.tobytes(), checksum)
    return checksum
