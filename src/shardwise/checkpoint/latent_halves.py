"""Latent attention's kv_b_proj, [heads * (key + value), latent], and the two halves that the decoder multiplies by.

They are k_b_proj, [heads * latent, key], and v_b_proj, [heads * value, latent]. Their quantization blocks run in
different directions, so GGUF files and our quantized folders store them apart. A catalog always lists the whole.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardwise.quantization.tensors import QuantizedTensor
from shardwise.sharding.tensor_plan import TensorPlan
from shardwise.tensors.sources import Catalog, ListedTensor, TensorSource
from shardwise.tensors.views import Joined, ListedView, Transposed, Window

_WHOLE, _KEYS, _VALUES = (f".{part}_b_proj.weight" for part in ("kv", "k", "v"))


@dataclass(frozen=True)
class _Whole(ListedView):
    halves: tuple[ListedTensor, ListedTensor]


def names_of_halves(whole: str) -> tuple[str, str]:
    return whole.replace(_WHOLE, _KEYS), whole.replace(_WHOLE, _VALUES)


def name_of_whole(name: str) -> str:
    """Any other tensor keeps its name."""
    return name.replace(_KEYS, _WHOLE).replace(_VALUES, _WHOLE)


def planned_whole(planned: Mapping[str, TensorPlan]) -> dict[str, TensorPlan]:
    """What a catalog must list for these."""
    listed = dict(planned)
    for whole, *halves in _among(planned):
        (rows, key), (value_rows, latent) = (listed.pop(name).shape for name in halves)
        listed[whole] = TensorPlan((rows // latent * key + value_rows, latent))
    return listed


def listed_whole(catalog: Mapping[str, ListedTensor]) -> Catalog:
    """Halves that don't fit together stay as they are, to be refused by name."""
    listed = dict(catalog)
    for whole, *names in _among(catalog):
        keys, values = (catalog[name] for name in names)
        if whole not in catalog and _heads(keys.shape, values.shape):
            dtype = _read_dtype(keys) if keys.dtype == values.dtype else "float32"
            listed[whole] = _Whole(_joined(keys, values), keys.path, dtype, (keys, values))
            del listed[names[0]], listed[names[1]]
    return listed


def saved_whole(tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """As transformers reads them, unless they are quantized."""
    saved = dict(tensors)
    for whole, *halves in _among(tensors):
        if not any(isinstance(saved[name], QuantizedTensor) for name in halves):
            saved[whole] = _joined(*map(saved.pop, halves))
    return saved


def halved(catalog: Mapping[str, ListedTensor], planned: Mapping[str, TensorPlan]) -> Catalog:
    """A whole that was quantized as one matrix is dequantized."""
    listed = dict(catalog)
    for name, *names in _among(planned):
        whole, shapes = listed.pop(name), [planned[each].shape for each in names]
        if isinstance(whole, _Whole) and [each.shape for each in whole.halves] == shapes:
            listed |= zip(names, whole.halves, strict=True)
            continue
        heads, key = _runs(whole, _heads(*shapes)), shapes[0][1]
        keys = Joined(tuple(Transposed(Window(head, 0, range(key)), 0, 1) for head in heads), 0)
        values = Joined(tuple(Window(head, 0, range(key, head.shape[0])) for head in heads), 0)
        for half, view in zip(names, (keys, values), strict=True):
            listed[half] = ListedView(view, whole.path, _read_dtype(whole))
    return listed


def _among(tensors: Mapping[str, object]) -> Iterator[tuple[str, str, str]]:
    """The names of each whole whose halves are both there, and of those."""
    for whole in (name_of_whole(name) for name in tensors if name.endswith(_KEYS)):
        keys, values = names_of_halves(whole)
        if values in tensors:
            yield whole, keys, values


def _heads(keys: tuple[int, ...], values: tuple[int, ...]) -> int:
    """From the shapes of the halves. 0 if they don't fit together."""
    if len(keys) != 2 or len(values) != 2 or 0 in (*keys, *values):
        return 0
    heads, left = divmod(keys[0], values[1])
    return 0 if left or values[0] % heads else heads


def _runs(tensor: TensorSource, count: int) -> list[Window]:
    size = tensor.shape[0] // count
    return [Window(tensor, 0, range(index * size, (index + 1) * size)) for index in range(count)]


def _joined(keys: TensorSource, values: TensorSource) -> Joined:
    count = _heads(keys.shape, values.shape)
    heads = zip(_runs(keys, count), _runs(values, count), strict=True)
    return Joined(tuple(part for key, value in heads for part in (Transposed(key, 0, 1), value)), 0)


def _read_dtype(tensor: ListedTensor) -> str:
    return "float32" if isinstance(tensor, QuantizedTensor) else tensor.dtype
